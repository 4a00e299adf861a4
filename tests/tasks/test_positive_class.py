"""Inference of the positive class from two class names."""

import pytest

from zoo.tasks.positive_class import find_positive_class

POSITIVE_NEGATIVE_PAIRS = (
    "1/0 1/-1 1.0/0.0 True/False yes/no class_1/class_0 def_front/ok_front Parasitized/Uninfected Cracked/Uncracked "
    "fire/nofire fire/non_fire Fire/NoFire damaged/intact with_mask/without_mask PNEUMONIA/NORMAL malignant/benign "
    "unhealthy/healthy abnormal/normal not_ok/ok NOK/OK invalid/valid unsafe/safe glioma/no_tumor defect/defect-free "
    "Tomato___Late_blight/Tomato___healthy 0_scratch/1_good Positive/Negative cracked/no_crack Demented/NonDemented"
)
AMBIGUOUS_PAIRS = (
    "cat/dog 1/2 0/90 real/fake no_entry/stop north/south noodle/rice indoor/outdoor uniform/casual good/ok "
    "0_cat/1_dog normal_left/normal_right crack/rust clean_energy/coal 玫瑰/雏菊"
)


@pytest.mark.parametrize("pair", POSITIVE_NEGATIVE_PAIRS.split())
def test_names_with_one_reading_determine_the_positive_class(pair):
    labels = pair.split("/")
    assert find_positive_class(labels) == find_positive_class(labels[::-1]) == labels[0]


@pytest.mark.parametrize("pair", AMBIGUOUS_PAIRS.split())
def test_other_names_have_no_positive_class(pair):
    assert find_positive_class(pair.split("/")) is None
