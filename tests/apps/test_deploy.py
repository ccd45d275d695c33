import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import highdicom
import numpy as np
import pydicom
import pytest

import mskmri
from mskmri.cli import main
from mskmri.inference.predict import Answer, Prediction
from mskmri.model.trained import Model
from mskmri.reports.dicom.report import structured_report
from mskmri.reports.dicom.sources import Sources
from tests.apps.conftest import assert_valid, program, send
from tests.helpers import (
    KNEE,
    infer,
    make_series,
    oblique_study,
    probabilities,
    read_rows,
    save_series,
    shared_data,
    stack,
    train,
    write_series,
)

pytest.importorskip("monai.deploy.core", reason="MONAI Deploy is not installed: run `make deploy-env`")


def deploy(model, studies, output, *more):
    return main(["deploy", "-m", str(model), "-i", str(studies), "-o", str(output), "--accept", "all", *more])


def items(dataset):
    for item in dataset.get("ContentSequence", []):
        yield item
        yield from items(item)


def test_the_report_says_what_the_bundle_says(bundle, tmp_path, orthanc):
    model = Model.in_bundle(bundle)
    study = oblique_study(tmp_path / "study", model.plane, SpecificCharacterSet="ISO_IR 100", PatientName="Müller^Zoë")
    (expected,) = infer(bundle, study, tmp_path / "bundle")
    assert deploy(bundle, study, tmp_path / "out", "--explain") == 0
    np.testing.assert_allclose(
        probabilities(read_rows(tmp_path / "out/predictions.csv")), probabilities([expected]), atol=1e-4
    )

    (path,), heatmaps = tmp_path.glob("out/*.dcm"), sorted(tmp_path.glob("out/*/*.dcm"))
    report, sources = highdicom.sr.srread(path), [pydicom.dcmread(file) for file in study.iterdir()]
    (group,) = report.content.get_image_measurement_groups()
    np.testing.assert_allclose([m.value for m in group.get_measurements()], probabilities([expected])[0], atol=1e-4)
    assert group.get_qualitative_evaluations()[0].value.meaning == expected["prediction"]
    assert {i.referenced_sop_instance_uid for i in group.source_images} == {
        s.SOPInstanceUID for s in sources if s.SeriesNumber == 4
    }
    assert report.PatientName == "Müller^Zoë" and report.SeriesInstanceUID not in {s.SeriesInstanceUID for s in sources}

    dump = subprocess.run([program("dsrdump"), "+Pl", path], capture_output=True, text=True, check=True).stdout
    assert model.version in dump and "research use only" in dump
    for file in (path, heatmaps[0]):
        assert_valid(file)
    images = list(map(pydicom.dcmread, heatmaps))
    numbers = {source.SOPInstanceUID: source.InstanceNumber for source in sources if source.SeriesNumber == 4}
    linked = [numbers[own.ReferencedSOPInstanceUID] for image in images for own in image.SourceImageSequence]
    assert linked in ([1, 2, 3, 4, 5, 6], [6, 5, 4, 3, 2, 1])
    assert images[0].pixel_array[320:].max() > 200  # the caption
    assert f"{probabilities([expected])[0, 1]:.2f}" in images[0].ImageComments and "research" in images[0].ImageComments
    assert len(set(send(orthanc, [*study.iterdir(), path, *heatmaps]))) == 1


def test_each_study_gets_a_report_or_its_reason(knee, tmp_path, capsys):
    studies = tmp_path / "studies"
    write_series(studies / "anonymous", StudyInstanceUID="1.2.10")  # with no Type 2 attribute at all
    write_series(studies / "axial", plane="axial", StudyInstanceUID="1.2.11")
    shutil.make_archive(studies / "zipped", "zip", oblique_study(tmp_path / "study", "sagittal"))
    np.save(studies / "array.npy", stack())
    assert deploy(knee / "models/model.onnx", studies, tmp_path / "out") == 1
    assert [row["status"] for row in read_rows(tmp_path / "out/predictions.csv")] == ["ok", "refused", "refused", "ok"]
    assert "no sagittal series" in capsys.readouterr().err
    reports = sorted(tmp_path.glob("out/*.dcm"))
    assert [path.name.partition("-")[0] for path in reports] == ["anonymous", "zipped_zip"]
    assert pydicom.dcmread(reports[0]).PatientID == ""
    assert_valid(reports[0])
    assert deploy(knee, studies, tmp_path / "out", "--series", "absent") == 1 and not list(tmp_path.glob("out/*.dcm"))


def test_reports_say_what_was_assessed_and_repeat_themselves(knee, binary_data, tmp_path):
    effusion = train(KNEE, binary_data, tmp_path / "effusion", finding="Effusion", classes="no,yes")
    datasets = []
    for number, side in ((24, "L"), (25, "R")):
        pixels = np.load(binary_data / f"00{number}.npy").astype(np.uint16)
        datasets += make_series(pixels, Laterality=side, SeriesNumber=number)[0]
    for path in save_series(study := tmp_path / "study", datasets).iterdir():
        del (dataset := pydicom.dcmread(path)).SOPClassUID
        dataset.save_as(path)
    for bundle in (knee, effusion):
        assert deploy(bundle, study, tmp_path / "out", "--explain") == 0
    assert deploy(knee / "models/model.ts", study, tmp_path / "again", "--explain") == 0
    first, again = (
        {pydicom.dcmread(p).SOPInstanceUID for p in (tmp_path / n).rglob("*.dcm")} for n in ("out", "again")
    )
    assert again < first and len(first) == 2 * len(again)

    said = {}
    for path in tmp_path.glob("out/*-report.dcm"):
        assert_valid(path)
        report = highdicom.sr.srread(path)
        (group,), (algorithm,) = report.content.get_image_measurement_groups(), report.ContributingEquipmentSequence
        (site,) = group.finding_sites
        assert report.SOPClassUID == pydicom.uid.Comprehensive3DSRStorage and site.value.meaning == "Knee"
        assert algorithm.PurposeOfReferenceCodeSequence[0].CodeMeaning == "Processing Algorithm" and algorithm.DeviceUID
        texts = [
            item.get("TextValue", "") + item.ConceptNameCodeSequence[0].CodeMeaning
            for item in items(report)
            if "ConceptNameCodeSequence" in item
        ]
        said[algorithm.ManufacturerModelName, site.laterality.meaning] = "\n".join(texts)
    assert said.keys() == {(name, side) for name in ("knee_acl_tslice", "knee_effusion") for side in ("Left", "Right")}
    intact = said["knee_acl_tslice", "Left"]
    assert "ACL tear, left knee: intact." in intact and "is below the threshold" in intact and "predicts" not in intact
    assert (
        "Effusion: probability of no" in said["knee_effusion", "Right"] and "acl" not in said["knee_effusion", "Right"]
    )


def test_real_series_get_valid_reports(knee, tmp_path):
    for folder in filter(Path.is_dir, shared_data("vendor-dicom").iterdir()):
        exam, prediction = (
            mskmri.read_exam(folder),
            Prediction(None, {"": Answer(Model.in_bundle(knee).finding, np.array([0.25, 0.75]))}),
        )
        report = structured_report(prediction, Model.in_bundle(knee), Sources(exam.meta["exam"]))
        report.save_as(path := tmp_path / f"{folder.name}.dcm", enforce_file_format=True)
        assert_valid(path)
        images = [item.ReferencedSOPSequence[0] for item in items(report) if item.ValueType == "IMAGE"]
        assert sum(np.size(image.get("ReferencedFrameNumber", 1)) for image in images) == exam.shape[-1]


def test_torchscript_runs_in_the_stock_operator(bundle, binary_data, graded_data, tmp_path):
    from monai.deploy.conditions import CountCondition
    from monai.deploy.core import AppContext, Application, Image, IOType, Operator
    from monai.deploy.operators import DICOMDataLoaderOperator, DICOMSeriesSelectorOperator, DICOMSeriesToVolumeOperator
    from monai.deploy.operators.monai_bundle_inference_operator import IOMapping, MonaiBundleInferenceOperator

    pixels = np.load((binary_data if "knee" in bundle.name else graded_data) / "0029.npy").astype(np.uint16)
    datasets, _ = make_series(pixels, Model.in_bundle(bundle).plane, SliceThickness=4)
    study, results = save_series(tmp_path / "study", datasets), []

    class Keep(Operator):
        def setup(self, spec):
            spec.input("pred")

        def compute(self, op_input, op_output, context):
            results.append(op_input.receive("pred"))

    class Stock(Application):
        def compose(self):
            loader = DICOMDataLoaderOperator(self, CountCondition(self, 1), input_folder=study, name="loader")
            selector, volume = (
                DICOMSeriesSelectorOperator(self, name="selector"),
                DICOMSeriesToVolumeOperator(self, name="volume"),
            )
            inference = MonaiBundleInferenceOperator(
                self,
                app_context=AppContext({"model": str(bundle / "models/model.ts")}),
                input_mapping=[IOMapping("image", Image, IOType.IN_MEMORY)],
                output_mapping=[IOMapping("pred", np.ndarray, IOType.IN_MEMORY)],
                name="inference",
            )
            self.add_flow(loader, selector, {("dicom_study_list", "dicom_study_list")})
            self.add_flow(selector, volume, {("study_selected_series_list", "study_selected_series_list")})
            self.add_flow(volume, inference, {("image", "image")})
            self.add_flow(inference, Keep(self, name="keep"))

    Stock(["stock"]).run()
    np.testing.assert_allclose(results, probabilities(infer(bundle, study, tmp_path / "out")), atol=1e-4)
    study = write_series(tmp_path / "foreign", plane=Model.in_bundle(bundle).plane, SliceThickness=4)
    with pytest.raises(Exception, match="unlike the model's training exams"):
        Stock(["stock"]).run()
    assert len(results) == 1


def test_the_packager_takes_the_layout_as_far_as_docker(knee, tmp_path):
    images = dict.fromkeys(("igpu", "dgpu", "cpu"), "base")
    builders = {
        kind: dict.fromkeys(("jetson", "igx-igpu", "igx-dgpu", "sbsa", "x86_64", "x64-workstation"), "builder")
        for kind in images
    }
    sdk = {"wheel-version": "4.2.0", "debian-version": "4.2.0", "base-images": images, "build-images": builders}
    manifest = {"4.2.0": {"holoscan": sdk, "health-probes": {}}}  # in place of the one that it would download
    (tmp_path / "artifacts.json").write_text(json.dumps(manifest))
    layout = knee / "export/deploy"
    words = [
        Path(sys.executable).with_name("monai-deploy"),
        "package",
        layout / "app",
        "-c",
        layout / "app.yaml",
        "-m",
        layout / "models",
    ]
    words += [
        "-t",
        "knee:1",
        "--platform",
        "x86_64",
        "-l",
        "DEBUG",
        "--source",
        tmp_path / "artifacts.json",
        "--build-cache",
        tmp_path,
    ]
    done = subprocess.run(
        words, capture_output=True, text=True, env={"PATH": str(tmp_path)}, cwd=tmp_path
    )  # Docker is not on it
    log = done.stdout + done.stderr
    assert '"knee_acl_tslice": "/opt/holoscan/models/knee_acl_tslice"' in log and "COPY ./app " in log, log


def test_nothing_reaches_for_the_network(own_knee, tmp_path):
    """Inference, export and the packaged application, with no route out, and every connection attempt traced."""
    isolate = [
        program("unshare"),
        "--map-root-user",
        "--net",
        program("strace"),
        "-f",
        "--seccomp-bpf",
        "-o",
        tmp_path / "trace",
    ]
    if subprocess.run([*isolate, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot make a network namespace and trace it")
    study, home = oblique_study(tmp_path / "study", "sagittal"), tmp_path / "home"
    script = f"""
import runpy, sys
sys.path.insert(0, "{next(own_knee.glob("export/deploy/app/*.whl"))}")
import monai.bundle, mskmri.cli
assert ".whl" in mskmri.__file__
config = "{own_knee}/configs/inference.json"
monai.bundle.run(config_file=config, dataset_dir="{study}", model="model.onnx", explain=True, accept="all")
sys.argv = ["app"]
runpy.run_path("{own_knee}/export/deploy/app", run_name="__main__")
"""
    home.mkdir()
    environment = {
        "HOME": str(home),
        "PATH": os.environ["PATH"],
        "HOLOSCAN_INPUT_PATH": str(study),
        "MSKMRI_ACCEPT": "all",
    }
    environment |= {"HOLOSCAN_OUTPUT_PATH": "deployed", "HOLOSCAN_MODEL_PATH": str(own_knee / "export/deploy/models")}
    for words in (["-m", "mskmri", "export", own_knee], ["-c", script]):
        done = subprocess.run(
            [*isolate, "-e", "trace=connect,sendto", sys.executable, *words],
            env=environment,
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        assert "AF_INET" not in (tmp_path / "trace").read_text()
    assert len(list(tmp_path.glob("deployed/*.dcm"))) == 1
    assert not [path for path in home.rglob("*") if path.is_file() and "matplotlib" not in str(path)]


def test_a_whole_study_gets_one_report_with_each_finding(reader, studies, tmp_path):
    (expected,) = infer(reader, studies / "exams/0001", tmp_path / "bundle")
    assert deploy(reader / "models/model.onnx", studies / "exams/0001", tmp_path / "out", "--explain") == 0
    (path,), heatmaps = tmp_path.glob("out/*.dcm"), list(map(pydicom.dcmread, tmp_path.glob("out/*/*/*.dcm")))
    groups = highdicom.sr.srread(path).content.get_image_measurement_groups()
    assert [group.tracking_identifier.partition(",")[0] for group in groups] == ["ACL", "Medial meniscus", "Cyst"]
    found = [measurement.value for group in groups for measurement in group.get_measurements()]
    np.testing.assert_allclose(found, probabilities([expected])[0], atol=1e-4)
    assert len(groups[0].source_images) == len(list(studies.glob("exams/0001/[2-5]/*"))) == len(heatmaps) / 3
    assert len({image.SeriesInstanceUID for image in heatmaps}) == 3 * 4
    assert_valid(path)
