#![deny(unused_must_use)]

#[spinrpc::service]
trait Service {
    fn touch(&self);
}

fn forget(client: ServiceClient) {
    client.touch();
}

fn main() {
    let _ = forget;
}
