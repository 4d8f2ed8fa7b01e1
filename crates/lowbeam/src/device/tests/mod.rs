//! The choice of devices, on machines that are only described.

mod choice;
mod mock;
mod placement;
