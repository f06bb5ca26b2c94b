"""From the way a row names a picture or a video to its pixels."""
