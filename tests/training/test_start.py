import pytest
import torch
from ignite.engine import Events

from mskmri import MaxPoolHead
from mskmri.config.workflows import open_workflow
from mskmri.model.trained import Model
from tests.helpers import KNEE, TINY


@pytest.mark.parametrize("unstick", [True, False])
def test_a_network_that_is_sure_of_one_class_recovers(binary_data, tmp_path, unstick):
    """Its bias is such that the penalty loss has no gradient left in float32."""
    settings = TINY[KNEE] | {"image_size": 32, "pretrained": False, "epochs": 5, "average_weights": "null"}
    settings |= {"loss#unstick": unstick, "learning_rate": 2e-3, "freeze_backbone": True}
    workflow = open_workflow(KNEE, "train", dataset_dir=binary_data, output_dir=tmp_path, **settings)
    head = workflow.parser.get_parsed_content("network").head
    workflow.trainer.add_event_handler(Events.STARTED, lambda: head.linear.bias.data[0].fill_(120))
    workflow.run()
    model = Model.in_bundle(tmp_path)
    assert model.description.training.history[0]["train_loss"] == pytest.approx(4)
    assert head.linear.weight.any() == unstick


def test_the_papers_loss_takes_over_once_the_network_does_better_than_guessing(binary_data, tmp_path):
    settings = TINY[KNEE] | {"image_size": 32, "pretrained": False, "epochs": 8, "learning_rate": 1e-3}
    open_workflow(KNEE, "train", dataset_dir=binary_data, output_dir=tmp_path, **settings).run()
    history = Model.in_bundle(tmp_path).description.training.history
    assert all(epoch["loss_of_guessing"] == pytest.approx(4) for epoch in history)  # 4 / 0.5, half of the time
    expected = [1, *(int(epoch["train_loss"] > 3) for epoch in history[:-1])]
    assert [epoch["followed_cross_entropy"] for epoch in history] == expected and 0 in expected


def test_a_centred_head_is_the_papers_head_with_another_bias():
    centred, plain, features = MaxPoolHead(6, 2, centred=True), MaxPoolHead(6, 2), torch.rand(4, 3, 6) + 5
    torch.nn.init.normal_(centred.linear.weight)
    centred(features)
    centred.centre.update(1)
    plain.linear.weight.data = centred.linear.weight
    plain.linear.bias.data = -centred.linear.weight @ features.amax(dim=1).mean(dim=0)
    torch.testing.assert_close(centred.eval()(features), plain(features))


def test_the_start_takes_no_larger_steps_than_its_limit(binary_data, tmp_path):
    settings = TINY[KNEE] | {
        "image_size": 32,
        "pretrained": False,
        "epochs": 1,
        "learning_rate": 0.1,
        "start_rate": 1e-5,
    }
    workflow = open_workflow(KNEE, "train", dataset_dir=binary_data, output_dir=tmp_path, **settings)
    weight = workflow.parser.get_parsed_content("network").encoder.backbone.fc.weight
    before = weight.clone()
    workflow.run()
    assert 0 < (weight - before).abs().max() < 16 * 3.2e-5  # Adam's largest step, for each exam
