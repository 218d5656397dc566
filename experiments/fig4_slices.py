"""AI-PR Fig. 4: central slices of the truth and of each reconstruction, at 0.15 ppp.

python experiments/fig4_slices.py [--quick]
"""

from paper import paper_scene, parse, reconstructions

import aipr_jax
from aipr_jax.piv.results.frame_plots import draw_slices

if __name__ == "__main__":
    args = parse(__doc__)
    scene, truth = paper_scene(args, aipr_jax.Conditions(ppp=0.15))
    volumes = {"truth": truth}
    for name, result in reconstructions(scene, args.methods):
        assert result.volume is not None
        volumes[f"{name}, Q = {aipr_jax.quality(result.volume, truth):.3f}"] = result.volume
    draw_slices(args.out / "fig4.png", volumes, scene.grid)
