"""Find each source's recipe and filters at any step."""

from bisect import bisect_right

from streampack.config import Config, SourceConfig
from streampack.lanes.recipe import Recipe
from streampack.lanes.stages import Stage
from streampack.packing import Packing
from streampack.schedule.timeline import Timeline
from streampack.tokenize import Tokenizer


class Recipes:
    """This fits each recipe once, however many sources and stages have it."""

    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self._fitted: dict[str, Recipe] = {}

    def fit(self, source: SourceConfig | None, packing: Packing, seq_len: int) -> Recipe:
        key = repr((source and (source.packing, source.objective, source.special_tokens), packing, seq_len))
        if key not in self._fitted:
            self._fitted[key] = Recipe.fit(self._config, self._tokenizer, source, packing, seq_len)
        return self._fitted[key]


class Stages:
    """Call this with a step to get one source's recipe and filters at that step."""

    def __init__(self, recipes: Recipes, timeline: Timeline, name: str, source: SourceConfig | None) -> None:
        self._recipes = recipes
        self._timeline = timeline
        self._name = name
        self._source = source
        self._changes = sorted({*timeline.stages, *(shape.step for shape in timeline.shapes)})
        self._found: dict[int, Stage] = {}

    def __call__(self, step: int) -> Stage:
        number = bisect_right(self._changes, step)
        if number not in self._found:
            timeline = self._timeline
            recipe = self._recipes.fit(self._source, timeline.packing(step), timeline.shape(step).seq_len)
            self._found[number] = Stage(recipe, timeline.filters(step, self._name))
        return self._found[number]
