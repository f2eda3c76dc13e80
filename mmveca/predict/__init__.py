"""Using a trained model: predictions, their output files, the test report, and export."""
