"""Runs the checks in `without_engine` on each version of vLLM, which has to be on the path of their process."""

from pathlib import Path

import pytest

from testkit.vllm_process import run_python


@pytest.mark.timeout(900)
@pytest.mark.parametrize("version", [pytest.param("0.34", marks=pytest.mark.slow), "0.35"])
def test_the_loader_on_real_models_with_no_engine(version, tmp_path):
    checks = sorted(Path(__file__).with_name("without_engine").glob("check_*.py"))
    run_python(version, tmp_path, ["-m", "pytest", "-q", f"--basetemp={tmp_path}/checks", *checks])
