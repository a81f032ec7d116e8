"""Plans and configs mean the same however they were saved or spelt, and say what is wrong without telling secrets."""

import codecs
import traceback

import pytest

from raywei.checkpoint.tp_plan import Plan
from raywei.integrations.vllm.options import Options
from raywei.prewarming.options import PrewarmOptions
from raywei.prewarming.plans import read_plan
from raywei.prewarming.serve_config import read_serve_config
from raywei.prewarming.tasks import Selector
from raywei.settings import Settings, parse_size, read_settings

SAVED = {
    "plain": str.encode,
    "bom and crlf": lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
}


@pytest.fixture
def write(tmp_path):
    def write(text, save=str.encode):
        (tmp_path / "file.yaml").write_bytes(save(text))
        return str(tmp_path / "file.yaml")

    return write


@pytest.fixture
def configure(write, monkeypatch):
    def configure(*arguments):
        monkeypatch.setenv("RAYWEI_CONFIG", write(*arguments))
        return read_settings()

    return configure


def plan(path):
    return read_plan(path, "token", None, Selector())


def serve_config(options, load_format="raywei"):
    engine = f"{{load_format: {load_format}, model_loader_extra_config: {options}}}"
    model = f"{{model_loading_config: {{model_id: m}}, engine_kwargs: {engine}}}"
    return f"applications:\n- args:\n    llm_configs:\n    - {model}\n"


@pytest.mark.parametrize(
    "text", ["20GB", "20 GiB", "20Gi", "20g", " 20480 mb ", "0.01953125TiB", "21_474_836_480 bytes"]
)
def test_sizes(text):
    assert parse_size(text) == 20 << 30


@pytest.mark.parametrize("text", ["", "GB", "-1GB", "20,5 GB", "20 GBs", "20i", "1e999", "nan", "10%"])
def test_what_is_no_size(text):
    with pytest.raises(ValueError, match="is not a size"):
        parse_size(text)


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_a_config(root, configure, save):
    text = "mode: Required\ncarrier: FILE\nvalidation: Full-Checksum\nscope: NUMA\nremote_on_miss: Require\n"
    assert configure(text + "numa_node: NUMA1\nscrub_bytes_per_second: 20 MB/s\naddress:\n", save) == Settings(
        root=root,
        mode="required",
        carrier="file",
        validation="full_checksum",
        scope="numa",
        remote_on_miss="require",
        numa_node=1,
        scrub_bytes_per_second=20 << 20,
    )


def test_variables_and_options(monkeypatch):
    for name, value in {"MODE": "DISABLED\r", "NUMA_NODE": "1", "SCRUB_BYTES_PER_SECOND": "1Gi"}.items():
        monkeypatch.setenv(f"RAYWEI_{name}", value)
    settings = read_settings(carrier="Plasma")
    assert (settings.mode, settings.numa_node, settings.carrier) == ("disabled", 1, "plasma")
    assert settings.scrub_bytes_per_second == 1 << 30
    assert PrewarmOptions(for_="vLLM") == PrewarmOptions(for_="vllm")
    options, theirs = Options.split({"stage": "RAW", "num_threads": 2, "enable_weights_track": False})
    assert (options.stage, len(theirs)) == ("raw", 2)


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_a_plan(write, save):
    text = """models:
- {source: a, for: Tensors, dtype: BF16, tp: "2", pin: "Yes", tp_plan: {q: ColWise, o: {dim: 1}}, revision: 1.10}
- {source: a, parallel: {tensor_parallel_size: "2", ulysses_mode: STRICT}, nodes: {labels: {cuda: 12.10, spot: true}}}
- {key: [01234567, ABCD]}
"""
    first, second, third = plan(write(text, save))
    assert (first.request.dtype, first.request.tp_size, first.request.revision, first.pin) == ("bf16", 2, "1.10", True)
    assert Plan.parse(first.request.tp_plan).describe() == Plan.parse({"q": 0, "o": 1}).describe()
    assert (second.request.tp_size, second.selectors[0].labels) == (2, {"cuda": "12.10", "spot": "true"})
    assert third.keys == ("01234567", "abcd")
    assert [loader.name for loader in read_serve_config(write(serve_config("{mode: REQUIRED}", "RayWei"), save))] == [
        "m"
    ]


@pytest.mark.parametrize(
    ("read", "text", "unknown", "nearest"),
    [
        (None, "timeout: 5", "file.yaml: timeout", "timeout_seconds"),
        (None, "RAYWEI_ROOT: /data", "RAYWEI_ROOT", "root"),
        (None, "carier:", "carier", "carrier"),
        (plan, "Models: [a]", "Models", "models"),
        (plan, "models: [{source: a, tp_size: 2}]", "tp_size", "tp"),
        (plan, "models: [{source: a, clas: }]", "clas", "class"),
        (plan, "models: [{source: a, nodes: {label: {a: b}}}]", "nodes.label", "labels"),
        (plan, "models: [{source: a, parallel: {ring_degre: 2}}]", "ring_degre", "ring_degree"),
        (plan, "models: [{source: a, tp_plan: {q: {dims: 0}}}]", "dims", "dim"),
        (plan, "models: [{source: a, tp_plan: {q: columnwise}}]", "columnwise", "colwise"),
        (read_serve_config, serve_config("{compile_cach: false}"), "compile_cach", "compile_cache"),
    ],
)
def test_an_unknown_key_suggests_the_nearest(write, configure, read, text, unknown, nearest):
    with pytest.raises(ValueError, match=f"{unknown}.*nearest is `{nearest}`"):
        read(write(text)) if read else configure(text)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("zzz: 1", "not one of root, mode"),
        ("numa_node: true", "1 or numa1"),
        ("scrub_bytes_per_second: fast", "'fast' is not a size"),
        ("scrub_bytes_per_second: yes", "is a size"),
        ("remote: [SECRET]", "one URI"),
        ('remote: "key:SECRET@bucket', "line 1"),
        ("remote: s3://key:SECRET@bucket: x", "line 1"),
        ("remot: s3://key:SECRET@bucket", "`remote`"),
        ("mode: required\n  remote=s3://key:SECRET@bucket", "mode"),
        ("{remote:s3://key:SECRET@bucket}", "unknown key"),
    ],
)
def test_a_bad_config_names_the_cause_and_no_secret(configure, text, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        configure(text)
    assert "SECRET" not in "".join(traceback.format_exception(caught.value))


def test_a_rule_that_lost_its_dimension_is_not_taken_to_replicate(write):
    with pytest.raises(ValueError, match="dim is empty"):
        plan(write("models: [{source: a, tp_plan: {q: {dim: , heads: 4}}}]"))


def test_settings_do_not_show_the_remote():
    settings = read_settings(remote="s3://key:SECRET@bucket")
    assert "SECRET" not in f"{settings} {settings!r}"
