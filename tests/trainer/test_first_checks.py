"""What a run says or refuses before it needs a framework."""

import json
import signal
from pathlib import Path

import pytest

from hyper_parallel.checkpoint.save import new_marker
from hyper_parallel.errors import UsageError
from hyper_parallel.runtime.termination import Termination
from hyper_parallel.trainer import Config, load_config
from hyper_parallel.trainer.batch_shape import padding_warning
from hyper_parallel.trainer.capacity import check_mesh_fits_here
from hyper_parallel.trainer.checkpointer import Progress, changed_settings, check_same_model
from hyper_parallel.trainer.checks import checked
from hyper_parallel.trainer.interruptions import Interruptions
from hyper_parallel.trainer.run_files import RunFiles, check_files_are_ours


def test_a_run_that_had_saved_does_not_start_anew(tmp_path):
    config, files = load_config("demo", [f"--train.checkpoint.output_dir={tmp_path}"]), RunFiles(tmp_path)

    def crash(resumed_from):
        record = Interruptions(tmp_path, files.summary, resumed_from)
        record.note(4, is_saved=True)
        record.close()

    crash(0)
    (folder := tmp_path / "step-00000004").mkdir()
    new_marker(folder).touch()
    checked(config, 1)
    files.finish({"config": {"model": {}}, "local_parameters": [1], "steps": 4})
    for text in (whole := files.summary.read_text()), whole[:30]:
        files.summary.write_text(text)
        check_files_are_ours(tmp_path)
        with pytest.raises(UsageError, match=r"had saved.*To start anew"):
            checked(config, 1)
    files.finish(json.loads(whole))
    assert files.summary.read_text() == whole
    files.summary.unlink()
    crash(2)
    with pytest.raises(UsageError, match="had saved"):
        checked(config, 1)


def test_a_run_may_go_on_with_the_same_adapters_written_another_way():
    def config(micro_batch_size=2, **lora):
        lora = {"r": 4, "target_modules": ["q_proj", "v_proj"]} | lora
        return Config().with_values({"model.lora": lora, "train.micro_batch_size": micro_batch_size})

    saved = Progress(step=1, samples=1, config=config())
    for same in config(alpha=8), config(target_modules=["v_proj", "q_proj", "v_proj"]), config(4):
        check_same_model(saved, same)
        assert not changed_settings(saved.config, same)
    check_same_model(saved, config(dropout=0.1))
    assert changed_settings(saved.config, config(4, dropout=0.1), goes_by_micro_batch=True) == [
        "model.lora.dropout from 0.0 to 0.1",
        "train.micro_batch_size from 2 to 4",
    ]
    with pytest.raises(UsageError, match=r"model: model\.lora\.alpha is 8\.0 there but 4\.0 here\. "):
        check_same_model(saved, config(alpha=4))


def test_much_padding_is_warned_of_with_a_size_that_fits():
    def warning(batch, micro):
        values = {"global_batch_size": batch, "micro_batch_size": micro, "accelerator.dp_shard": 8}
        return padding_warning(load_config("demo", [f"--train.{key}={value}" for key, value in values.items()]).train)

    assert "112 of a step's 128 rows" in warning(16, 16) and "micro_batch_size to 2." in warning(16, 16)
    assert "global_batch_size to 8." in warning(3, 1)
    assert warning(16, 2) == warning(13, 1) == ""


def test_a_mesh_that_this_host_cannot_hold_gets_the_plans_figure():
    config = load_config(str(Path(__file__).parents[2] / "examples/llama3_405b.yaml"), ["--train.device=cpu"])
    with pytest.raises(UsageError, match=r"needs 128 ranks.*cannot fit: by the plan"):
        check_mesh_fits_here(config, 1)


def test_the_first_signal_is_announced_at_once(capfd):
    with Termination() as termination:
        termination.notice = "got {}"
        for _ in range(2):
            signal.raise_signal(signal.SIGTERM)
        assert capfd.readouterr().err == "got SIGTERM\n"
