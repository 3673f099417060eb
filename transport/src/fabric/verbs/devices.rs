//! The host's devices: which are open, which have gone, and what addresses they have.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Weak};

use super::cm::{CmId, EventChannel};
use super::device::Device;
use crate::fabric::{Id, Registrar};
use crate::os::epoll::Readiness;
use crate::{Error, Result};

pub(super) struct Devices {
    open: Vec<Weak<Device>>,
    /// The contexts of devices that have gone, while ids are still bound to them.
    removed: BTreeSet<usize>,
    channel: Arc<EventChannel>,
    readiness: Arc<Readiness>,
    /// Anchors are named downwards from the top, and sockets upwards from zero.
    last_name: u64,
}

impl Devices {
    pub fn new(channel: &Arc<EventChannel>, readiness: &Arc<Readiness>) -> Self {
        let (channel, readiness) = (channel.clone(), readiness.clone());
        Self { open: Vec::new(), removed: BTreeSet::new(), channel, readiness, last_name: u64::MAX }
    }

    pub fn iter(&self) -> impl Iterator<Item = Arc<Device>> {
        self.open.iter().filter_map(Weak::upgrade)
    }

    fn find(&self, id: &CmId) -> Option<Arc<Device>> {
        self.iter().find(|device| Some(device.context().addr().get()) == id.context())
    }

    /// Binds a new id to the device that has `address`, if there is one.
    fn bind(&mut self, mut address: SocketAddr) -> Option<CmId> {
        self.last_name -= 1;
        address.set_port(0);
        let id = CmId::new(&self.channel, Id(self.last_name)).ok()?;
        id.bind(address).ok().and(id.context()).map(|_| id)
    }

    /// The device that `id` is bound to. A wildcard listener's clients may come on any.
    ///
    /// # Safety
    ///
    /// The result must be dropped before `id`.
    pub unsafe fn of(&mut self, id: &CmId) -> Result<Arc<Device>> {
        let (context, _) = id.device().ok_or_else(|| Error::lost("the device was removed"))?;
        self.open.retain(|device| device.strong_count() > 0);
        if let Some(device) = self.find(id) {
            return Ok(device);
        }
        // Where two devices share an address, the kernel may give the anchor to the other.
        let anchor = id.local_address().and_then(|address| self.bind(address));
        let anchor = anchor.filter(|anchor| anchor.context() == id.context());
        // SAFETY: the caller vouches for the context, and a device is kept longer only if it has an anchor.
        let device = Arc::new(unsafe { Device::open(context, anchor, &self.readiness) }?);
        self.open.push(Arc::downgrade(&device));
        Ok(device)
    }

    /// Binds an id to each port of each device, once for each IP version that the port has.
    fn bind_all(&mut self) -> Vec<(IpAddr, CmId)> {
        let (mut seen, interfaces) =
            (BTreeSet::new(), if_addrs::get_if_addrs().unwrap_or_default());
        let usable = interfaces.iter().filter(|it| !it.is_loopback() && !it.is_link_local());
        let bound = usable.filter_map(|it| Some((it.ip(), self.bind((it.ip(), 0).into())?)));
        bound.filter(|(ip, id)| seen.insert((id.device(), ip.is_ipv4()))).collect()
    }

    pub fn addresses(&mut self) -> Vec<IpAddr> {
        self.bind_all().into_iter().map(|(ip, _)| ip).collect()
    }

    pub fn registrars(&mut self) -> Result<Vec<Registrar>> {
        let (mut seen, mut registrars) = (BTreeSet::new(), Vec::<Registrar>::new());
        for (_, id) in self.bind_all().into_iter().filter(|(_, id)| seen.insert(id.context())) {
            // SAFETY: the fields of a tuple are dropped in order.
            let both = (unsafe { self.of(&id) }?, id);
            registrars.push(Box::new(move |memory| {
                // Naming the whole makes the closure own the id too.
                let both = &both;
                both.0.register(memory).map(drop)
            }));
        }
        Ok(registrars)
    }

    /// The anchor that has this name.
    pub fn anchor(&self, name: Id) -> Option<Arc<CmId>> {
        self.iter().filter_map(|device| device.anchor.clone()).find(|anchor| anchor.name() == name)
    }

    pub fn note_removed(&mut self, id: &CmId) {
        self.removed.extend(id.context());
        if let Some(device) = self.find(id) {
            device.registry.release_device();
        }
    }

    pub fn was_removed(&self, id: &CmId) -> bool {
        id.context().is_some_and(|context| self.removed.contains(&context))
    }

    pub fn let_go(&mut self, id: &CmId) {
        self.removed.retain(|context| Some(*context) != id.context());
        id.let_device_go();
    }
}
