"""What fitkit keeps on disk: run directories, checkpoints, saved models and exports."""
