#[derive(serde::Deserialize)]
struct OnlyIn;

#[spinrpc::service]
trait Service {
    fn fine(&self, value: u8) -> u8;
    fn takes(&self, value: OnlyIn);
    fn gives(&self) -> OnlyIn;
}

fn main() {}
