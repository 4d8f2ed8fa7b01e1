//! Naming devices, opening their back ends, and placing a model on one or several of them.
//!
//! A [`DeviceSet`] holds a model's devices. It gets them from the `chooser`, which knows the computer only through the
//! trait in `machine`, and keeps a `record` of each GPU that it has checked. A placed model's `demand` on its
//! devices may be reserved in a `budget` that it shares with other models.

mod budget;
mod chooser;
mod demand;
mod machine;
mod name;
mod open;
mod placement;
mod record;
mod set;
#[cfg(test)]
mod tests;

pub use budget::MemoryBudget;
pub(crate) use budget::Reservation;
pub(crate) use chooser::open_to_tune;
pub(crate) use demand::Demands;
pub use demand::{DeviceEstimate, MemoryEstimate};
pub use name::Device;
pub use open::{DeviceSettings, GpuInfo, devices};
pub(crate) use open::{OpenDevice, SharedBackend};
pub(crate) use placement::MemoryCap;
pub use placement::{Placement, PrefillDevice};
pub use set::DeviceSet;
pub(crate) use set::{MemoryNeeds, Placed};
