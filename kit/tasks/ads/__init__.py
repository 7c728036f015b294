"""Ad review: an agent gathers evidence on an advert with tools, files an audit and decides."""
