"""Accuracy under FGSM (Goodfellow et al., 2015) and PGD (Madry et al., 2018), in L-infinity."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from tsr_jax import batching, runtime
from tsr_jax.evaluation.error_analysis import Images
from tsr_jax.evaluation.metrics import Labels

EPSILONS = (1, 2, 4, 8)  # In pixel values, which are from 0 to 255.
PGD_STEP_COUNT = 10
_PGD_STEP_SIZE = 2.5 / PGD_STEP_COUNT  # Relative to epsilon. The steps can cross the whole ball.

ComputeLogits = Callable[[nnx.Module, jax.Array], jax.Array]


def measure_adversarial_accuracy(
    module: nnx.Module, compute_logits: ComputeLogits, images: Images, labels: Labels
) -> dict:
    """An image is correct at an epsilon only if no point tried within it is misclassified.

    Those points include the smaller epsilons', and PGD's include FGSM's. So accuracy never rises
    with epsilon, and PGD's is never above FGSM's.
    """
    classify = _compile_gradient_sign(module, compute_logits)
    clean, rng = images.astype(np.float32), np.random.default_rng(0)
    is_correct, clean_signs = classify(clean, labels)
    fgsm_indices = pgd_indices = np.flatnonzero(is_correct)  # Of the images that are still correct.
    fgsm_counts, pgd_counts = [len(fgsm_indices)], [len(pgd_indices)]

    for epsilon in EPSILONS:
        points = clean[fgsm_indices] + epsilon * clean_signs[fgsm_indices]
        fgsm_indices = fgsm_indices[classify(points.clip(0, 255), labels[fgsm_indices])[0]]
        pgd_indices = np.intersect1d(pgd_indices, fgsm_indices)
        offsets = epsilon * (2 * rng.random(clean[pgd_indices].shape, np.float32) - 1)
        for _ in range(PGD_STEP_COUNT + 1):  # The last iteration only classifies.
            points = (clean[pgd_indices] + offsets).clip(0, 255)
            is_correct, signs = classify(points, labels[pgd_indices])
            offsets = points - clean[pgd_indices] + np.float32(_PGD_STEP_SIZE * epsilon) * signs
            pgd_indices = pgd_indices[is_correct]
            offsets = offsets[is_correct].clip(-epsilon, epsilon)
        fgsm_counts.append(len(fgsm_indices))
        pgd_counts.append(len(pgd_indices))

    return {
        "attack": {
            "epsilons": [0, *EPSILONS],
            "fgsm": [count / len(labels) for count in fgsm_counts],
            "pgd": [count / len(labels) for count in pgd_counts],
            "pgd_steps": PGD_STEP_COUNT,
        },
        "attack_count": len(labels),
    }


def _compile_gradient_sign(
    module: nnx.Module, compute_logits: ComputeLogits
) -> Callable[[np.ndarray, Labels], tuple[np.ndarray, np.ndarray]]:
    """Returns a function: (images, labels) -> (is_correct, sign of the loss gradient).

    It is compiled once, for both attacks and all epsilons. The loop over steps stays on the host,
    which drops each image at its first misclassification.
    """
    graph, state = nnx.split(module)

    def compute_loss(images: jax.Array, state: nnx.State, labels: jax.Array) -> tuple:
        with jax.default_matmul_precision("float32"):
            logits = compute_logits(nnx.merge(graph, state, copy=True), images)
        is_label = jax.nn.one_hot(labels, logits.shape[1], dtype=bool)
        # Cross-entropy is the softplus of this margin, so their gradients have the same signs.
        # Its own gradient underflows for a confident prediction, which would hide the weakness.
        loss = jax.nn.logsumexp(logits, axis=1, where=~is_label).sum() - logits.sum(where=is_label)
        return loss, logits.argmax(axis=1) == labels

    @jax.jit(compiler_options=runtime.get_compile_options())
    def compute_gradient_sign(state: nnx.State, batch: dict) -> tuple[jax.Array, jax.Array]:
        gradient, is_correct = jax.grad(compute_loss, has_aux=True)(
            batch["image"], state, batch["label"]
        )
        # A NaN, as from the square root of a zero variance, must not reach the image.
        return is_correct, jnp.sign(jnp.nan_to_num(gradient)).astype(jnp.int8)

    def classify_batches(examples: dict, batch_size: int) -> tuple[np.ndarray, np.ndarray]:
        function = functools.partial(compute_gradient_sign, state)
        return batching.apply_in_batches(function, examples, batch_size)

    def classify(images: np.ndarray, labels: Labels) -> tuple[np.ndarray, np.ndarray]:
        if not len(labels):
            return np.zeros(0, bool), np.zeros(images.shape, np.int8)
        if runtime.is_accelerator():
            return classify_batches({"image": images, "label": labels}, 256)
        # A CPU kernel uses one core, so each thread runs whole batches.
        chunks = (
            {"image": images[start : start + 16], "label": labels[start : start + 16]}
            for start in range(0, len(labels), 16)
        )
        results = batching.map_in_threads(lambda chunk: classify_batches(chunk, 16), chunks)
        is_correct, signs = map(np.concatenate, zip(*results, strict=True))
        return is_correct, signs

    return classify
