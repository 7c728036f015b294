"""What a run leaves: its folder, mirrors of it, the merged model and the Hub."""
