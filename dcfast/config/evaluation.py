"""The settings that judge an encoder. None of them changes what is trained."""

from dcfast.config.section import Section, setting


class EvalSettings(Section):
    knn: bool = setting(True, "Score kNN before and after pre-training.", free=True)
