"""The figures that the papers report."""

# Li 2017, "Noise-Tolerant Deep Learning for Histopathological Image Segmentation".
CIRCLE_ACCURACY = (81.63, 83.71, 93.38, 82.0, 82.49, 97.71)
"""Table 3.1: U-Net on eroded, dilated and both; NTN on eroded and dilated; ANTN."""

TRICHROME_ACCURACY = {
    "K-Means": 89.09,
    "Otsu": 79.25,
    "U-Net, K-Means": 93.33,
    "U-Net, Otsu": 85.90,
    "U-Net, both": 90.43,
    "NTN, K-Means": 92.90,
    "NTN, Otsu": 81.26,
    "ANTN, both": 94.78,
}
"""Table 3.2."""

TRICHROME_SCORE = {
    "K-Means": (1.588, 1.624, 1.097, 1.465, 0.789, 0.776, 6.086, 2.052, 1.099, 1.079, 0.683),
    "Otsu": (5.326, 10.235, 4.749, 7.338, 3.513, 4.154, 22.132, 6.476, 5.519, 5.434, 3.196),
    "U-Net, K-Means": (0.206, 0.245, 0.385, 0.257, 0.357, 0.338, 0.292, 0.371, 0.210, 0.243, 0.162),
    "U-Net, Otsu": (0.115, 0.187, 0.302, 0.152, 0.173, 0.145, 0.239, 0.170, 0.159, 0.241, 0.211),
    "U-Net, both": (0.120, 0.138, 0.153, 0.150, 0.191, 0.169, 0.209, 0.171, 0.118, 0.117, 0.077),
    "NTN, K-Means": (0.097, 0.175, 0.195, 0.173, 0.204, 0.208, 0.280, 0.202, 0.144, 0.156, 0.073),
    "NTN, Otsu": (0.098, 0.146, 0.198, 0.128, 0.153, 0.128, 0.095, 0.119, 0.161, 0.218, 0.133),
    "ANTN, both": (0.069, 0.094, 0.138, 0.101, 0.135, 0.125, 0.107, 0.152, 0.089, 0.098, 0.071),
}
"""Table 3.3: E on each of its slides."""

# Gao et al. 2012, "Simplified Labeling Process for Medical Image Segmentation".
METRIC_NAMES = ("Sensitivity", "Specificity", "Dice")

GAUSSIAN_SCORES = {
    "LR": ((0.9307, 0.0207), (0.9987, 0.0027), (0.9570, 0.0158)),
    "rLR": ((0.9920, 0.0040), (0.9687, 0.0031), (0.9809, 0.0013)),
    "SLR": ((0.9153, 0.0248), (0.9987, 0.0027), (0.9508, 0.0158)),
    "rSLR": ((0.9840, 0.0033), (0.9807, 0.0020), (0.9833, 0.0015)),
}
"""Table 2: sensitivity, specificity and Dice, each with its spread."""

CERVIGRAM_SCORES = {
    "LR on the truth": (0.8351, 0.8820, 0.8157),
    "LR": (0.9486, 0.5660, 0.6950),
    "rLR": (0.8175, 0.8825, 0.8058),
    "SLR": (0.9354, 0.5931, 0.7012),
    "rSLR": (0.7121, 0.8986, 0.7517),
}
"""Table 3: sensitivity, specificity and Dice."""
