"""The functions that the everyday jobs apply, on both sides."""


def anomaly(dataset):
    return dataset - dataset.mean("time")


def rolling(dataset):
    return dataset.rolling(time=5).mean()
