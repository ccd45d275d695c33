import nibabel
import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import mskmri
from mskmri.datasets.prepared import prepare
from mskmri.datasets.records import Record
from mskmri.inference.explain.explainer import Explainer, Explanation
from mskmri.inference.runtime import runnable
from mskmri.model.decision import Decision
from mskmri.model.trained import Model
from mskmri.reports.grid import on_own_grid
from mskmri.reports.pages import viewer_cases
from tests.helpers import KNEE, infer, make_series, probabilities, read_rows, refusal, save_series, stack, train


def explain(bundle, path, method):
    model = Model.in_bundle(bundle)
    exam = prepare(model.preprocessing(), Record("exam", path))
    return exam, Explainer(model, runnable(model), method)(exam, [model.finding.name])[1][model.finding.name][0]


def as_map(values):
    enlarged = F.interpolate(values[:, None], 32, mode="bicubic")[:, 0].clamp(min=0)
    return (enlarged / enlarged.max()).detach().numpy()


@given(
    axes=st.permutations(range(3)),
    flips=st.tuples(*[st.sampled_from([1, -1])] * 3),
    place=st.tuples(st.integers(0, 4), st.integers(2, 37), st.integers(2, 11)),
)
def test_a_map_returns_to_the_voxel_it_came_from(knee, tmp_path_factory, axes, flips, place):
    voxels = np.zeros((5, 40, 14), dtype=np.float32)
    voxels[place] = 1
    image = nibabel.Nifti1Image(
        voxels, make_series(voxels.astype(np.uint16), spacing=(0.5, 0.9, 4), turn=(5, 9, -8))[1]
    )
    nibabel.save(
        image := image.as_reoriented(np.column_stack([axes, flips])), path := tmp_path_factory.mktemp("map") / "a.nii"
    )
    steps = Model.in_bundle(knee).preprocessing()
    steps.transforms[-1].transform.size = 96
    exam = prepare(steps, Record("exam", path))
    heat = on_own_grid(Explanation(exam, "", exam.image[0].numpy()))
    assert heat.shape == image.shape and heat.argmax() == image.get_fdata().argmax()


def test_a_flipped_and_permuted_file_has_the_same_map_in_patient_space(bundle, tmp_path):
    plane = Model.in_bundle(bundle).plane
    datasets, affine = make_series(stack(), plane, spacing=(0.5, 0.8, 4), turn=(8, -6, 10))
    save_series(tmp_path / "exams/dicom", datasets)
    nibabel.save(
        nibabel.Nifti1Image(stack(), affine).as_reoriented([[1, -1], [2, -1], [0, 1]]), tmp_path / "exams/a.nii"
    )
    rows = infer(bundle, tmp_path / "exams", tmp_path / "out", explain=True)
    first, second = (nibabel.as_closest_canonical(nibabel.load(tmp_path / "out" / row["heatmap"])) for row in rows)
    np.testing.assert_allclose(first.affine, second.affine, atol=1e-3)
    np.testing.assert_allclose(first.get_fdata(), second.get_fdata(), atol=0.01)
    assert (first.get_fdata().max() >= 0.5) == (
        rows[0]["prediction"] != Model.in_bundle(bundle).classes[0]
    ) or plane != "sagittal"
    np.testing.assert_allclose(
        probabilities(rows), probabilities(infer(bundle, tmp_path / "exams", tmp_path / "plain")), atol=1e-5
    )
    slices = read_rows(tmp_path / "out" / rows[0]["heatmap"].replace(".nii.gz", ".csv"))
    for column in ["relevance", "t_weight"][: 1 + (plane == "sagittal")]:
        assert sum(float(row[column]) for row in slices) == pytest.approx(1, abs=1e-4)


def test_gradcam_equals_the_textbook_formula(knee, binary_data):
    exam, explanation = explain(knee, binary_data / "0025.npy", "gradcam")
    network = Model.in_bundle(knee).network()
    maps = network.features(exam.image.transpose(0, 1), None)
    logits = network.scores(maps, None)[0, 0]
    (gradient,) = torch.autograd.grad(logits[1] - logits[0], maps)
    expected = (gradient.mean(dim=(2, 3), keepdim=True) * maps).sum(dim=1).relu()
    np.testing.assert_allclose(explanation.maps / explanation.peak, as_map(expected), atol=1e-3)


@pytest.mark.parametrize(("method", "first"), [("rollout", 0), ("last_attention", -1)])
def test_rollout_equals_the_product_of_timms_own_matrices(shoulder, graded_data, method, first):
    exam, explanation = explain(shoulder, graded_data / "0029.npy", method)
    encoder, plain, matrices = (
        Model.in_bundle(shoulder).network().encoder,
        timm.create_model("test_vit", img_size=32, num_classes=0).eval(),
        [],
    )
    plain.load_state_dict(encoder.backbone.state_dict())
    for block in plain.blocks:
        block.attn.fused_attn = False
        block.attn.attn_drop.register_forward_hook(lambda _, __, attention: matrices.append(attention.mean(dim=1)))
    plain((exam.image.transpose(0, 1) - encoder.mean) / encoder.std)
    product = torch.eye(5)
    for attention in matrices[first:]:
        product = F.normalize(attention + torch.eye(5), p=1, dim=2) @ product
    np.testing.assert_allclose(
        explanation.maps / explanation.peak, as_map(product[:, 0, 1:].reshape(-1, 2, 2)), atol=1e-4
    )


def test_the_map_is_of_the_finding_and_faint_without_one(tmp_path, binary_data):
    bundle = train(KNEE, binary_data, tmp_path / "model", "cached", epochs=8, learning_rate=3e-3, image_size=64)
    model, peaks = mskmri.load(bundle, accept="all"), {0: [], 1: []}
    for i in range(24, 32):
        peaks[i % 2].append(model.predict(binary_data / f"{i:04d}.npy", explain=True).heatmap.max())
    assert max(peaks[0]) < 0.5 < min(peaks[1])

    model.model.finding.decision = Decision("strict", 1, 0.9999)  # so that the tear is missed
    missed = model.predict(binary_data / "0025.npy", explain=True)
    place = np.unravel_index(missed.heatmap.argmax(), missed.heatmap.shape)
    assert missed.prediction == "intact" and place[0] == 1 and missed.heatmap.max() < 0.5
    assert viewer_cases(missed.details, missed.details.answers["ACL tear"], missed.exam)[0]["data"]["start"] == 1


def test_a_method_for_the_other_kind_of_backbone_is_refused(knee, binary_data):
    assert "gradient or gradcam" in refusal(explain, knee, binary_data / "0000.npy", "rollout")
