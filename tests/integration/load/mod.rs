//! What calls cost when Redis is far away, and what the server does when there are too many.

mod abandoned;
mod overload;
mod round_trips;
