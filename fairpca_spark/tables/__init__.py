"""The Source, Sink and InPlaceWriter interfaces, and the logic that formats share."""
