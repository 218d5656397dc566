"""AI-PR Table 1: seconds per frame at 0.15 ppp, beside the published ones, which are from other hardware.

    python experiments/table1_time.py [--quick]

For compilation time, memory and peers, see benchmarks/methods.py.
"""

from paper import paper_scene, parse, reconstructions

from aipr_jax import Conditions
from aipr_jax.io.tables import write_table

PUBLISHED = {"mlos": 512.5, "sf-mart-5": 5333.5, "sf-mart-10": 9881.5, "aipr": 524.5}

if __name__ == "__main__":
    args = parse(__doc__)
    scene, _ = paper_scene(args, Conditions(ppp=0.15))
    rows = []
    for name, result in reconstructions(scene, args.methods, warm=True):
        rows.append((name, round(result.seconds, 3), "" if args.quick else PUBLISHED.get(name, "")))
        print(*rows[-1], flush=True)
    write_table(args.out / "table1.csv", ["method", "seconds", "published seconds"], rows)
