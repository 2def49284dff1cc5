"""`atb bench`: ourselves, our peers and the hardware floor, interleaved in one run."""
