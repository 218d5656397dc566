"""AI-PR Fig. 5: Q against seeding density, without noise.

python experiments/fig5_density.py [--quick]
"""

from paper import parse, sweep

from aipr_jax import Conditions

if __name__ == "__main__":
    args = parse(__doc__, (0.05, 0.1, 0.15, 0.2, 0.25, 0.3))
    sweep(args, "fig5", "particles per pixel", {ppp: Conditions(ppp=ppp) for ppp in args.at})
