"""Using a trained model: the parts behind train.generate, train.evaluate and train.export."""
