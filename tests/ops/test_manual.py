import re
from pathlib import Path


def test_the_examples_of_the_layers_run():
    page = (Path(__file__).parents[2] / "docs/layers.md").read_text(encoding="utf-8")
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert len(examples) >= 6
    exec("\n".join(examples), {})
