"""`streampack verify` checks every hash and count of a sharded or tokenized corpus."""

from argparse import Namespace
from collections import Counter
from functools import partial

from tqdm import tqdm

from streampack.cli.terminal import printable, report
from streampack.config import Reading
from streampack.core.cores import usable_cores
from streampack.corpus import find_inputs
from streampack.errors import ConfigError
from streampack.formats.shard import Shard
from streampack.formats.token_part import TokenPart
from streampack.sharder.executors import runner
from streampack.sharder.verify import find_damage


def run(arguments: Namespace) -> int:
    inputs, _ = find_inputs(arguments.folder, Reading(storage_options=arguments.storage_options, split="all"))
    shards = [found for found in inputs if isinstance(found, Shard | TokenPart)]
    if not shards:
        raise ConfigError("there is no manifest.json to verify against: give a folder that `shard` or `tokenize` wrote")
    with runner(min(len(shards), arguments.workers or usable_cores())) as run_tasks:
        checked = run_tasks(partial(find_damage, shard) for shard in shards)
        damage = [line for found in tqdm(checked, total=len(shards), leave=False, disable=None) for line in found]
    for line in () if arguments.json else damage:
        print(printable(line))
    documents = sum(shard.entry.num_documents for shard in shards)
    kinds = Counter("shards" if isinstance(shard, Shard) else "parts" for shard in shards)
    report({**kinds, "documents": documents, "damage": damage if arguments.json else len(damage)}, arguments.json)
    return 1 if damage else 0
