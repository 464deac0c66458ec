"""`python -m napari_noisyseg.pretraining` trains every shipped network again, and writes it into the package."""

from napari_noisyseg.pretraining.schedule import train_shipped_networks

if __name__ == "__main__":
    train_shipped_networks()
