"""The formats of oneDNN: its verbose logs and the shape files of benchdnn, which describe problems alike."""
