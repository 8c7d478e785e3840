"""Running on several devices and in several processes.

`devices.Devices` says which device holds which rows and weights, and `team.Team` is how processes agree with each
other. With one device and one process, both do nothing, so the rest of fitkit has one code path.
"""
