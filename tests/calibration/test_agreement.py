import numpy as np
import pytest

from aipr_jax.calibration.agreement import PairAgreement, shifts_from_pairs

PAIRS = [(0, 1), (0, 2), (0, 3), (1, 2), (1, 3), (2, 3)]


@pytest.mark.parametrize(("others", "moves"), [(None, False), (0.0, True)])
def test_one_pairs_peak_moves_no_camera_if_the_others_found_no_partners(rig, others, moves):
    pairs = [PairAgreement(pair, 7.0 if pair == (1, 2) else others, 0.0, 0.2) for pair in PAIRS]
    assert np.any(shifts_from_pairs(pairs, *rig[:2])) == moves
