from dataclasses import asdict, fields
from pathlib import Path

import pytest

from tsm import TSMError
from tsm.cli import main
from tsm.config import SECTIONS, Config, load_config, recipes

ROOT = Path(__file__).parents[1]
NESTED = "[" * 5000 + "]" * 5000
BOMB = "[&a0 [x, x], " + ", ".join(f"&a{n + 1} [*a{n}, *a{n}]" for n in range(40)) + "]"


@pytest.fixture
def read(tmp_path):
    def read(text, flags=None, encoding="utf-8"):
        (tmp_path / "recipe.yaml").write_bytes(text.encode(encoding))
        return load_config(tmp_path / "recipe.yaml", flags)

    return read


def test_flags_win_over_the_file_and_the_file_over_the_defaults(read):
    config = read("train: {epochs: 3, lr: 3e-4}", {"train": {"epochs": 5}})
    assert (config.train.epochs, config.train.lr, config.train.batch_size) == (5, 3e-4, 16)


def test_a_resolved_config_is_a_recipe(read):
    model = {"heads": ["context"], "pretrained": Path("weights.pth")}
    config = load_config({"model": model, "data": {"group": r"_s(\d+)", "crop_scale": [0.5, 1]}})
    assert config.model.heads == ("context",)
    assert read(config.to_yaml()) == load_config(config) == config


@pytest.mark.parametrize("name", recipes())
def test_built_in_recipes_load_by_name(name):
    assert load_config(name) != Config()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_people_save_them(read, encoding):
    text = "# café\r\nmodel:\r\n  # size: 1\r\ntrain.epochs: 3\r\ntrain:\r\n  lr: '0.5' \r\n"
    text += "version: '1'"
    assert read(text, encoding=encoding) == load_config({"train": {"epochs": 3, "lr": 0.5}})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: {epoch: 3}", "no setting train.epoch; did you mean train.epochs"),
        ("train: {epochs: 2.5}", "train.epochs"),
        ("train: {epochs: }", "train.epochs has no value"),
        ("train: {epochs: 0}", "train.epochs must be at least 1, not 0"),
        ("train: {lr: .nan}", "train.lr must be a positive number"),
        ("train: {lr: '0,001'}", "train.lr"),
        ("train: 3", "train must be a section"),
        ("train: {lr: 1}\ntrain: {epochs: 2}", "line 2 repeats 'train'"),
        ("train.lr: 1\ntrain: {lr: 2}", "repeats train.lr"),
        ("model: {shift: sideways}", "past_first"),
        ("model: {heads: [nose]}", "attention"),
        ("model: {num_segments: 1}\ntrain: {batch_size: 1}", "BatchNorm"),
        ("data: {crop_scale: [1, 0.5]}", "data.crop_scale must be"),
        ("data: {group: '('}", "not a regular expression"),
        ("version: 2", "format version 2.*Upgrade"),
        ("train:\n\tlr: 1", "line 2"),
        ("device: !!python/object/apply:os.getcwd []", "cannot read"),
        ("", "must hold settings"),
        ("device: !!bool maybe", "cannot read"),
        ("[a]: 1", "cannot read"),
        ("train:\n  lr:\xa00.1\n  epochs: 3", "(?s)line 3.*no-break spaces"),
        ("data: {group: 'a{99999999999}'}", "not a regular expression"),
        ("data: {size: 4096}\nmodel: {num_segments: 64}", "a clip's .* at most 1073741824"),
        ("model: {heads: [[context]]}", "one value or a flat list"),
        ("model: &m {heads: *m}", "nested over 10 levels"),
        (f"train: {{lr: {10**400}}}", "too large|at most"),
        (f"model: {{heads: {NESTED}}}", "nested over 10 levels"),
        (f"model: {{heads: '{NESTED}'}}", "nested over 10 levels"),
        (f"model: {{heads: {BOMB}}}", "over 10 aliases"),
        (f"model: {{heads: '{BOMB}'}}", "over 10 aliases"),
        ("#" * 100_001, "at most 100000 bytes"),
    ],
    ids=lambda text: text[:30],
)
def test_mistakes_are_named(read, text, message):
    with pytest.raises(TSMError, match=message):
        read(text)


def test_leading_zeros_do_not_make_a_number_octal(read):
    train = read("train: {epochs: 030, lr_drops: [010, 019], seed: 0}").train
    assert (train.epochs, train.lr_drops, train.seed) == (30, (10, 19), 0)


def test_a_few_aliases_are_fine(read):
    config = read("model: {shift_blocks: &blocks [layer3.0], non_local: *blocks}")
    assert config.model.non_local == ("layer3.0",)


@pytest.mark.parametrize("flags", [["--model.heads", NESTED * 9], [f"--train.epochs={BOMB}"]])
def test_flags_have_the_limits_of_a_recipe(flags, capsys):
    with pytest.raises(SystemExit):
        main(["train", "videos", *flags])
    assert "over 10" in (message := capsys.readouterr().err) and len(message) < 200


@pytest.mark.parametrize("section", SECTIONS)
def test_every_number_has_a_limit(section):
    harmless = "checkpoint_seconds", "clip_norm", "seed"
    kinds = int, int | None, float, float | None
    names = [f.name for f in fields(SECTIONS[section]) if f.type in kinds]
    assert names
    for name in {*names} - {*harmless}:
        for value in 10**9, -1:
            with pytest.raises(TSMError, match=rf"{section}\.{name} must be .*, not {value}"):
                SECTIONS[section](**{name: value})


@pytest.mark.parametrize(
    ("name", "value", "rule"),
    [
        ("model.shift", "sideways", "one of past_first"),
        ("model.freeze", None, "one of none"),
        ("model.heads", ("context", "nose"), "one of context"),
        ("model.heads", "context", "a list"),
        ("model.shift_blocks", "layer3", "one of alternate"),
        ("model.fused", "false", "True or False"),
        ("data.decoder", "typo", "one of pyav, decord"),
        ("data.size", "224", "a number"),
        *(("data.cache", word, "auto, true, false") for word in ("none", "None", "0", "Auto", "")),
        ("train.precision", "half", "one of auto"),
        ("eval.crops", 2, "one of 1, 3, 10"),
        ("eval.average", "mean", "one of logits"),
    ],
)
def test_settings_built_in_python_are_checked(name, value, rule):
    section, setting = name.split(".")
    with pytest.raises(TSMError, match=f"{name} must be {rule}"):
        SECTIONS[section](**{setting: value})


def test_an_unknown_recipe_lists_the_known_ones():
    with pytest.raises(TSMError, match=r"neither a file nor a built-in recipe \(.*demo"):
        load_config("dmeo")


def test_the_manual_lists_every_setting():
    manual = (ROOT / "docs/settings.md").read_text(encoding="utf-8")
    names = [f"{name}.{key}" for name, section in SECTIONS.items() for key in asdict(section())]
    assert [name for name in names if f"| `{name}` |" not in manual] == []


def test_an_unknown_setting_of_a_run_may_be_a_newer_one(tmp_path):
    (path := tmp_path / "config.yaml").write_text("model: {shift_depth: 2}")
    with pytest.raises(TSMError, match=r"model.shift_depth; .*\nIf a newer tsm wrote it, upgrade"):
        load_config(path)
