"""What `Decoder` and `BeamSearch` share."""
