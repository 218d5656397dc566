"""AI-PR Fig. 6: Q against image noise, at 0.15 ppp.

python experiments/fig6_noise.py [--quick]
"""

from paper import parse, sweep

from aipr_jax import Conditions

if __name__ == "__main__":
    args = parse(__doc__, (0, 0.1, 0.2, 0.3))
    cases = {noise: Conditions(ppp=0.15, noise=noise) for noise in args.at}
    sweep(args, "fig6", "noise in image standard deviations", cases)
