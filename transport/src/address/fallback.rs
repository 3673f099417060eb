//! An ordered list of addresses, of which the first that works is taken.

use std::vec;

use super::Address;
use crate::contain::log;
use crate::{Error, ErrorKind, Result, Settings};

/// Goes through a list such as `rdma://host:7471,tcp://host:7471`.
pub struct Fallback {
    rest: vec::IntoIter<Address>,
    failed: Vec<(Address, Error)>,
}

impl Address {
    /// Reads one address, or several with commas between them.
    #[doc(hidden)]
    pub fn parse_list(text: &str) -> Result<Vec<Address>> {
        let text = text.trim();
        let list: Vec<Self> = text
            .strip_suffix(',')
            .unwrap_or(text)
            .split(',')
            .map(str::parse)
            .collect::<Result<_>>()?;
        let has_tls = |address: &&Self| address.apply(&Settings::default()).has_tls();
        if let Some((with, without)) =
            list.iter().find(has_tls).zip(list.iter().find(|address| !has_tls(address)))
        {
            let message = format!(
                "{with} asks for TLS and {without} does not; give each address of a list its own `tls_` keys"
            );
            return Err(Error::new(ErrorKind::InvalidAddress, message));
        }
        Ok(list)
    }
}

impl Fallback {
    /// Reads a list. It fails if any of the addresses is malformed, even one that would not be
    /// reached.
    pub fn new(list: &str) -> Result<Self> {
        Ok(Self { rest: Address::parse_list(list)?.into_iter(), failed: Vec::new() })
    }

    /// Returns the next address to try. When none is left, the error lists every cause. Its kind is
    /// that of the last failure that may pass by itself, or else of the last failure.
    pub fn next_address(&mut self) -> Result<Address> {
        self.rest.next().ok_or_else(|| {
            let describe = |(address, cause): &(Address, Error)| format!("to {address}: {cause}");
            let causes = self.failed.iter().map(describe).collect::<Vec<_>>().join("; nor ");
            let chief = self.failed.iter().max_by_key(|(_, cause)| !cause.is_lasting());
            let kind = chief.map_or(ErrorKind::InvalidAddress, |(_, cause)| cause.kind());
            Error::new(kind, format_args!("cannot connect {causes}"))
        })
    }

    /// Notes why an address did not work.
    pub fn fail(&mut self, address: Address, cause: Error) {
        self.failed.push((address, cause));
    }

    /// The addresses that were passed over, now that `taken` has worked.
    pub fn finish(self, taken: &Address) -> Vec<(Address, Error)> {
        for (address, cause) in &self.failed {
            log!(info, "connected to {taken} in place of {address}: {cause}");
        }
        self.failed
    }
}
