//! What each side of a connection offers in the handshake, and what the two then settle.

use bytes::{Buf, BufMut};

use crate::ring::Ring;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    Client,
    Server,
}

/// One registered byte that a peer may READ, to learn that our device is there.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct ProbeByte {
    pub address: u64,
    pub key: u32,
}

/// The features of a hello or a welcome. A peer that knows none of them sends zeros for their bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Features {
    /// Whether this side knows the credit rules for windows that grow, and allows them.
    pub can_grow: bool,
    /// Whether this side's window starts at its [floor](Ring::floor), if the peer `can_grow`.
    pub is_lean: bool,
    /// What a side on iWARP gives the peer's probes to read.
    pub probe_byte: Option<ProbeByte>,
    /// The MTU of this side's RoCE port: a power of two from 256 to 4,096.
    pub mtu: Option<u16>,
    pub has_tls: bool,
    /// Whether, with TLS, this side lets one-sided transfers bypass the cipher.
    pub allows_one_sided: bool,
}

impl Features {
    const MTU_SHIFT: u32 = 8;

    pub fn bits(self) -> u32 {
        let mtu = self.mtu.map_or(0, |bytes| bytes.ilog2() - 7);
        u32::from(self.can_grow)
            | u32::from(self.is_lean) << 1
            | u32::from(self.probe_byte.is_some()) << 2
            | u32::from(self.has_tls) << 3
            | u32::from(self.allows_one_sided) << 4
            | mtu << Self::MTU_SHIFT
    }

    /// Appends the fields that the bits announce.
    pub fn put_fields(self, out: &mut Vec<u8>) {
        if let Some(ProbeByte { address, key }) = self.probe_byte {
            out.put_u64_le(address);
            out.put_u32_le(key);
        }
    }

    /// Reads the bits that it knows and their fields, and ignores the rest.
    pub fn parse(bits: u32, mut fields: &[u8]) -> Option<Self> {
        let mtu = bits >> Self::MTU_SHIFT & 7;
        let probe_byte = if bits & 4 == 0 {
            None
        } else {
            let address = fields.try_get_u64_le().ok()?;
            Some(ProbeByte { address, key: fields.try_get_u32_le().ok()? })
        };
        Some(Self {
            can_grow: bits & 1 != 0,
            is_lean: bits & 2 != 0,
            has_tls: bits & 8 != 0,
            allows_one_sided: bits & 16 != 0,
            probe_byte,
            mtu: (1..=5).contains(&mtu).then(|| 128 << mtu),
        })
    }
}

/// What the handshake settled, as one side sees it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Terms {
    pub side: Side,
    pub nonce: u32,
    pub ring: Ring,
    pub peer_ring: Ring,
    pub features: Features,
    pub peer_features: Features,
    pub max_message_bytes: usize,
}

impl Terms {
    /// The terms between two sides that have the same ring, and no features.
    pub fn plain(side: Side, ring: Ring, max_message_bytes: usize) -> Self {
        let (features, peer_features) = (Features::default(), Features::default());
        Self { side, nonce: 0, ring, peer_ring: ring, features, peer_features, max_message_bytes }
    }

    /// Whether packets are sealed. Control hands over no link whose sides differ in this.
    pub fn has_tls(&self) -> bool {
        self.features.has_tls
    }

    pub fn allows_one_sided(&self) -> bool {
        self.features.allows_one_sided && self.peer_features.allows_one_sided
    }

    /// Whether the connection follows the credit rules for windows that grow.
    pub fn grows(&self) -> bool {
        let (ours, theirs) = (self.features, self.peer_features);
        ours.can_grow && theirs.can_grow && (ours.is_lean || theirs.is_lean)
    }

    /// The windows that this side and the peer start with, and never fall below.
    pub fn floors(&self) -> (u16, u16) {
        let floor = |ring: Ring, features: Features| {
            if self.grows() && features.is_lean { ring.floor() } else { ring.window() }
        };
        (floor(self.ring, self.features), floor(self.peer_ring, self.peer_features))
    }

    /// The server's MTU, if the client's is larger. RoCE takes the client's for both directions
    /// unchecked, so anything longer than this would be dropped on the wire.
    pub fn narrow_mtu(&self) -> Option<usize> {
        let (ours, theirs) = self.features.mtu.zip(self.peer_features.mtu)?;
        let (client, server) =
            if self.side == Side::Client { (ours, theirs) } else { (theirs, ours) };
        (client > server).then_some(server.into())
    }

    /// The length of the longest packet, in either direction.
    pub fn packet_bytes(&self) -> usize {
        let slot_bytes = self.ring.slot_bytes().min(self.peer_ring.slot_bytes());
        slot_bytes.min(self.narrow_mtu().unwrap_or(usize::MAX))
    }
}
