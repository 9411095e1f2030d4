"""The fork server imports this once, which spares each rank and worker up to eight seconds of imports."""

import gc
from importlib import import_module

MODULES = """
    helpers lightning torch.distributed.checkpoint torch.distributed.fsdp torch.distributed.run
    torchdata.stateful_dataloader transformers.models.llama.modeling_llama transformers.trainer trl.trainer.dpo_trainer
"""

gc.disable()
for name in MODULES.split():
    import_module(name)
gc.freeze()
gc.enable()
