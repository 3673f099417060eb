//! Keeps a pool's members equal to the addresses of a host name.

use std::collections::BTreeMap;
use std::time::Duration;

use spinrpc_transport::engine::{Host, lock, log};

use super::member::{Dialler, Member};
use super::status::SharedStatus;
use crate::{Address, Result, Settings, sleep, spawn_blocking};

/// How soon a name that has never been found is looked up again, at the latest.
const RETRY: Duration = Duration::from_secs(1);

/// Looks the name up this often, until it is dropped. A failed lookup leaves the members as they are.
pub(super) async fn follow(name: &Member, dialler: &Dialler, interval: Duration) {
    let target = &name.status.target;
    loop {
        match look_up(target, &dialler.options.settings).await {
            Ok(addresses) => {
                let mut found = lock(&name.status.found);
                let known: BTreeMap<_, _> =
                    found.drain(..).map(|status| (status.target.clone(), status)).collect();
                let status = |address: &Address| {
                    known
                        .get(address.as_ref())
                        .cloned()
                        .unwrap_or_else(|| SharedStatus::new(address.as_ref(), None))
                };
                found.extend(addresses.iter().map(status));
                dialler.has_new_roster.set(true);
                dialler.note_change();
            }
            Err(error) if name.status.is_resolved() => {
                log!(warn, "keeping the members of {target}: {error}")
            }
            Err(error) => name.fail(error, dialler),
        }
        sleep(if name.status.is_resolved() { interval } else { interval.min(RETRY) }).await;
    }
}

async fn look_up(name: &str, settings: &Settings) -> Result<Vec<Address>> {
    let name = name.parse::<Address>()?.with_tls_name(settings);
    spawn_blocking(move || Host::current().look_up(&name)).await?
}
