"""Error analysis on the host: predictions, feature importance and the result of a learning rate sweep.

`predictions.Predictions` is the public class. It wraps a `prediction_data.PredictionData`, on which the modules
`construction`, `cases`, `curves`, `thresholds`, `calibration`, `report`, `rescoring`, `tables` and `archive` work.
`importance` and `sweep` stand alone. Nothing here runs a model.
"""
