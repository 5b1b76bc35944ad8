"""What each instruction computes, lane by lane."""
