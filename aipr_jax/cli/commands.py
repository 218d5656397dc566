"""The subcommands. They import the library when called, so that `--help` is quick."""

from cyclopts import App

from aipr_jax.cli import fields, particles, results, rig, spray, training

app = App(
    name="aipr",
    help="Volumetric PIV, from camera images to particles and velocity; and spray classification.",
    help_format="plaintext",
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)
_RIG = rig.calibrate, rig.init, rig.check, rig.selfcal
for command in (*_RIG, *particles.COMMANDS, *fields.COMMANDS, *results.COMMANDS, *training.COMMANDS):
    app.command(command)
app.command(spray.app)
