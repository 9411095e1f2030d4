from streampack.objectives.causal import Causal


class Chat(Causal, tag="chat", frozen=True):
    pass
