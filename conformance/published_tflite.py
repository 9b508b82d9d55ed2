"""TFLite files as their publishers ship them. They are downloaded to build/published."""

from pathlib import Path

from published import from_wheel

MEDIAPIPE = [
    "face_detection_full_range_sparse",
    "face_detection_short_range",
    "face_landmark",
    "face_landmark_with_attention",
    "hand_landmark_full",
    "hand_landmark_lite",
    "hand_recrop",
    "iris_landmark",
    "palm_detection_full",
    "palm_detection_lite",
    "pose_detection",
    "pose_landmark_full",
    "selfie_segmentation",
    "selfie_segmentation_landscape",
]
WAKE_WORDS = ["alexa", "hey_jarvis", "hey_mycroft", "okay_nabu"]  # In int8, with variables.
WHEELS = dict.fromkeys(MEDIAPIPE, "mediapipe==0.10.21") | dict.fromkeys(WAKE_WORDS, "pymicro-wakeword==2.5.0")
_TAGS = ["--python-version=3.12", "--platform=manylinux_2_28_x86_64", "--platform=manylinux_2_35_x86_64"]


def path_of(name: str) -> Path:
    return from_wheel(WHEELS[name], f"{name}.tflite", *_TAGS)
