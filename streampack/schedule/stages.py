"""Each source's recipe and filters at any step."""

from streampack.config import Config, SourceConfig
from streampack.lanes.recipe import Recipe
from streampack.lanes.stages import Stage
from streampack.packing import Packing
from streampack.schedule.timeline import Timeline
from streampack.tokenize import Tokenizer


class Recipes:
    """Each is fitted once, however many sources and stages have it."""

    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self._fitted: dict[str, Recipe] = {}

    def fit(self, source: SourceConfig | None, packing: Packing, seq_len: int) -> Recipe:
        key = repr((source and source.packing, source and source.objective, packing, seq_len))
        if key not in self._fitted:
            self._fitted[key] = Recipe.fit(self._config, self._tokenizer, source, packing, seq_len)
        return self._fitted[key]


class Stages:
    """Of one source. Call it with a step."""

    def __init__(self, recipes: Recipes, timeline: Timeline, name: str, source: SourceConfig | None) -> None:
        self._recipes = recipes
        self._timeline = timeline
        self._name = name
        self._source = source
        self._found: dict[tuple[int, int], Stage] = {}

    def __call__(self, step: int) -> Stage:
        timeline = self._timeline
        seq_len = timeline.shape(step).seq_len
        key = timeline.stage(step), seq_len
        if key not in self._found:
            recipe = self._recipes.fit(self._source, timeline.packing(step), seq_len)
            self._found[key] = Stage(recipe, timeline.filters(step, self._name))
        return self._found[key]
