"""What every layer shares: errors, plain types, pictures, the hardware and the action parser."""
