//! The traits in which families of devices differ, as read from their drivers.

use crate::fabric::rc::PoolLimits;

/// The kind of device that all hosts of a simulation have.
#[derive(Clone, Copy, Debug)]
pub struct Profile {
    /// The family.
    pub name: &'static str,
    /// The longest packet that needs no registered memory.
    pub inline_bytes: usize,
    /// What it does about memory windows.
    pub windows: MemoryWindows,
    /// Whether sends and WRITEs complete before they have arrived, and are sent again without end.
    pub is_iwarp: bool,
    /// Whether polling a completion of a destroyed queue pair reads freed memory.
    pub leaves_dangling: bool,
    /// How each worker shares its registered memory out.
    pub pool: PoolLimits,
}

/// What a device does about memory windows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryWindows {
    /// It has none, and says so.
    None,
    /// It claims to have them, and cannot allocate one.
    Unallocatable,
    /// It refuses a bind of more bytes than this.
    UpTo(usize),
}

impl Profile {
    /// Soft-RoCE, which is the default.
    pub const SOFT_ROCE: Self = Self {
        name: "Soft-RoCE",
        inline_bytes: 220,
        windows: MemoryWindows::UpTo(usize::MAX),
        is_iwarp: false,
        leaves_dangling: false,
        pool: PoolLimits::DEFAULT,
    };

    /// Every family. ConnectX's limit on a bind is scaled down, so that small tests pass it.
    pub const ALL: [Self; 6] = {
        let base = Self { windows: MemoryWindows::None, inline_bytes: 96, ..Self::SOFT_ROCE };
        [
            Self::SOFT_ROCE,
            Self { name: "ConnectX", windows: MemoryWindows::UpTo(1000), ..Self::SOFT_ROCE },
            Self { name: "Broadcom", windows: MemoryWindows::Unallocatable, ..base },
            Self { name: "Marvell", leaves_dangling: true, inline_bytes: 60, ..base },
            Self { name: "Intel iWARP", is_iwarp: true, inline_bytes: 48, ..base },
            Self {
                name: "Chelsio",
                is_iwarp: true,
                leaves_dangling: true,
                inline_bytes: 0,
                ..base
            },
        ]
    };
}
