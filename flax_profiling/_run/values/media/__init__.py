"""Text, images and histograms, from the training thread to the job folder."""
