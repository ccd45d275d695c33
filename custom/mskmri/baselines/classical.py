"""The shoulder paper's classical classifiers, on the mean embedding of an exam's slices from a frozen backbone."""

from __future__ import annotations

import pydoc
import warnings
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch import nn

from mskmri import distributed
from mskmri.errors import UserError
from mskmri.networks.heads import masked_mean
from mskmri.training.findings import UNKNOWN, as_classes
from mskmri.training.step import Batch, Step, hand_over, pack

_SEEDED = {"random_state": 0}
CLASSIFIERS: dict[str, tuple[str, dict[str, Any]]] = {
    "logistic_regression": ("sklearn.linear_model.LogisticRegression", {"max_iter": 1000}),
    "adaboost": ("sklearn.ensemble.AdaBoostClassifier", _SEEDED),
    "nearest_neighbours": ("sklearn.neighbors.KNeighborsClassifier", {}),
    "decision_tree": ("sklearn.tree.DecisionTreeClassifier", _SEEDED),
    "random_forest": ("sklearn.ensemble.RandomForestClassifier", _SEEDED),
    "mlp": ("sklearn.neural_network.MLPClassifier", _SEEDED),
    "naive_bayes": ("sklearn.naive_bayes.GaussianNB", {}),
    "qda": ("sklearn.discriminant_analysis.QuadraticDiscriminantAnalysis", {"reg_param": 0.5}),
    "gaussian_process": ("sklearn.gaussian_process.GaussianProcessClassifier", _SEEDED),
    "svm": ("sklearn.svm.SVC", _SEEDED),
    "xgboost": ("xgboost.XGBClassifier", _SEEDED),
}


class ClassicalHead(nn.Module):
    """A scikit-learn or XGBoost classifier on standardised embeddings.

    Its state is the training embeddings and their labels, and it is fitted to them again when it is first used. So
    `model.pt` needs no pickle, and opens in any later scikit-learn. For the same reason it is never exported.
    """

    embeddings: torch.Tensor
    labels: torch.Tensor

    def __init__(self, in_features: int, num_classes: int, classifier: str = "logistic_regression") -> None:
        super().__init__()
        if classifier not in CLASSIFIERS:
            raise UserError(f"the classifier {classifier!r} is not one of {', '.join(CLASSIFIERS)}.")
        self.kind: Any = pydoc.locate(CLASSIFIERS[classifier][0])
        if self.kind is None:
            raise UserError("XGBoost is not installed. Run `mskmri install xgboost`.")
        self.classifier, self.num_classes = classifier, num_classes
        self.register_buffer("embeddings", torch.zeros(0, in_features))
        self.register_buffer("labels", torch.zeros(0, dtype=torch.long))
        self.collecting: list[torch.Tensor] | None = None
        self._fitted: Any = None

    def __prepare_scriptable__(self) -> NoReturn:
        raise UserError("a classical classifier holds its training exams' embeddings, and is not exported.")

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any) -> None:
        if f"{prefix}labels" in state_dict:
            self.set_examples(state_dict[f"{prefix}embeddings"], state_dict[f"{prefix}labels"])
        super()._load_from_state_dict(state_dict, prefix, *args)

    def set_examples(self, embeddings: torch.Tensor, labels: torch.Tensor) -> None:
        self.embeddings, self.labels, self._fitted = embeddings.to(self.embeddings), labels.to(self.labels), None

    def forward(self, features: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        pooled = masked_mean(features.float(), mask).detach()
        if self.collecting is not None:
            self.collecting.append(pooled)
        if self.collecting is not None or not len(self.labels):
            return pooled.new_zeros(len(pooled), self.num_classes)
        self._fitted = self._fitted or self._fit()
        inputs = pooled.double().cpu().numpy()
        if self.classifier == "svm":  # its margins become probabilities in the model's own calibration
            margins = torch.from_numpy(self._fitted.decision_function(inputs)).to(pooled)
            return torch.stack([-margins, margins], dim=1) / 2 if self.num_classes == 2 else margins
        return (torch.from_numpy(self._fitted.predict_proba(inputs)) + 1e-6).log().to(pooled)

    def _fit(self) -> Any:
        from sklearn.decomposition import PCA
        from sklearn.gaussian_process.kernels import RBF
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import StandardScaler

        options, steps = dict(CLASSIFIERS[self.classifier][1]), [StandardScaler()]
        if self.classifier == "gaussian_process":  # its default length scale of 1 makes all exams unlike each other
            options |= {"kernel": RBF(self.embeddings.shape[1] ** 0.5), "optimizer": None}
        if self.classifier == "qda":  # a class's covariance needs more exams than dimensions
            steps.append(
                PCA(max(1, min(32, self.embeddings.shape[1], int(self.labels.bincount().min()) - 1)), svd_solver="full")
            )
        with warnings.catch_warnings(action="ignore"):
            pipeline = make_pipeline(*steps, self.kind(**options))
            return pipeline.fit(self.embeddings.double().cpu().numpy(), self.labels.cpu().numpy())


class CollectStep(Step):
    """Hands a `ClassicalHead` the training exams' embeddings, in place of an update."""

    def __init__(self, head: ClassicalHead) -> None:
        if not isinstance(head, ClassicalHead):
            raise UserError("a classical classifier is for one finding. Train one for each.")
        if distributed.world_size() > 1:
            raise UserError("a classical classifier is fitted in one process. Run it without torchrun.")
        self.head, self._embeddings, self._labels = head, list[torch.Tensor](), list[torch.Tensor]()

    @torch.no_grad()
    def __call__(self, engine: Any, batch: Batch) -> list[dict]:
        packed, labels, lengths = pack(batch, engine.state.device)
        self.head.collecting = self._embeddings
        scores = engine.network.eval()(packed, lengths)
        self.head.collecting = None
        self._labels.append(as_classes(labels[:, 0]).to(engine.state.device))
        if engine.state.iteration % engine.state.epoch_length == 0:
            classes = torch.cat(self._labels)
            self.head.set_examples(torch.cat(self._embeddings)[classes != UNKNOWN], classes[classes != UNKNOWN])
            self._embeddings, self._labels = [], []
        return hand_over(engine, batch, scores[:, 0], labels, loss=0.0, counts=True)
