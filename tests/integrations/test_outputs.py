"""What a trainer writes beside its checkpoints."""

from unittest import mock

from raytrack.integrations.huggingface.outputs import Outputs
from raytrack.store.folder import Folder
from tests.store.sweeps import local


def test_a_trainers_file_is_deleted_only_once_it_is_stored(tmp_path):
    file = tmp_path / "output/completions.txt"
    file.parent.mkdir()
    file.write_text("yes")
    outputs = Outputs(str(file.parent), local(tmp_path / "trial"))
    with mock.patch.object(Folder, "write", side_effect=OSError("the disk is full")):
        outputs.close()
    assert file.exists()
    outputs.close()
    assert not file.exists()
    assert (tmp_path / "trial/trainer_output/completions.txt").read_text() == "yes"
