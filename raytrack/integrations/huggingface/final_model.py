"""Give each trial its own copy of the model that a script saves to a fixed path after training.

The fixed path is written too, as the script may load the model from there. So it ends up with the last trial's model,
and the sweep's closing lines say so.
"""

from pathlib import Path
from typing import Any

from raytrack.inside import notes


def keep_apart(trainer: Any) -> None:
    """Change ``save_model`` for the rest of the program. ``output_dir`` is the trial's own folder by now."""
    save_model = trainer.save_model
    trials_folder = Path(trainer.args.output_dir).resolve()

    def save_for_this_trial(output_dir: Any = None, *arguments: Any, **options: Any) -> None:
        if output_dir is not None and trials_folder.name not in str(output_dir):
            target = Path(output_dir).resolve()
            is_the_scripts_folder = target == trials_folder.parent
            copy = trials_folder if is_the_scripts_folder else trials_folder / target.name
            save_model(str(copy), *arguments, **options)
            notes.write(notes.SharedOutput(str(output_dir)))
        save_model(output_dir, *arguments, **options)

    trainer.save_model = save_for_this_trial
