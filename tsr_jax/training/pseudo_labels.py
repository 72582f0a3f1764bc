"""Sorts what a detector finds outside a scene's annotations into signs and false positives."""

import numpy as np
from PIL import Image

from tsr_jax import boxes
from tsr_jax.boxes import Edges
from tsr_jax.data.scene_set import CandidateFinder
from tsr_jax.model_file import ModelFile

_MIN_OBJECTNESS = 0.2
# A candidate that reaches either may be a sign. The second covers signs of no class.
_MIN_SIGN_CONFIDENCE, _MIN_SIGN_OBJECTNESS = 0.25, 0.85
_MAX_CONTAINMENT = 0.3  # Above this, a box belongs to an annotated sign.


def create_candidate_finder(teacher: ModelFile) -> CandidateFinder:
    """The default classifier verifies the candidates of the detector `teacher`."""
    from tsr_jax.inference.predictor import Predictor

    predictor = Predictor(None, teacher)

    def find_candidates(scene: Image.Image, annotated: Edges) -> tuple[Edges, Edges]:
        signs = predictor.detect([scene], _MIN_OBJECTNESS)[0].signs
        edges = boxes.convert_to_edges([sign.box for sign in signs]).astype(float)
        is_new = (boxes.compute_containment(edges[:, None], annotated) <= _MAX_CONTAINMENT).all(1)
        is_sign = np.array([sign.confidence for sign in signs]) >= _MIN_SIGN_CONFIDENCE
        is_sign |= np.array([sign.objectness for sign in signs]) >= _MIN_SIGN_OBJECTNESS
        return edges[is_new & is_sign], edges[is_new & ~is_sign]

    return find_candidates
