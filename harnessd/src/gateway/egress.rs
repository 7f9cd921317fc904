//! The policy for the destinations that a gateway may connect to. No I/O: the caller resolves host
//! names and lists the host's network interfaces.

use std::{
    net::IpAddr,
    sync::{Arc, LazyLock},
};

use ipnet::IpNet;
use url::Host;

use crate::util::net::{
    NetworkDestination, {self},
};

const WEB_PORTS: [u16; 2] = [80, 443];

/// The blocks of IANA's special-purpose registries that are not globally reachable, multicast, the
/// IPv6 blocks that wrap an IPv4 address (Teredo, 6to4), and Azure's host service, which has a
/// public address.
const NON_PUBLIC_NETWORKS: &[&str] = &[
    "0.0.0.0/8",
    "10.0.0.0/8",
    "100.64.0.0/10",
    "127.0.0.0/8",
    "168.63.129.16/32",
    "169.254.0.0/16",
    "172.16.0.0/12",
    "192.0.0.0/24",
    "192.0.2.0/24",
    "192.88.99.0/24",
    "192.168.0.0/16",
    "198.18.0.0/15",
    "198.51.100.0/24",
    "203.0.113.0/24",
    "224.0.0.0/3",
    "::/3",
    "2001::/23",
    "2001:db8::/32",
    "2002::/16",
    "3fff::/20",
    "4000::/2",
    "8000::/1",
];

/// The part of a policy that can change while the gateway runs.
pub trait EgressExtension: Send + Sync {
    fn find_added_destination(&self, host: &Host, port: u16) -> Option<EgressDecision>;

    /// Called on the gateway's thread for each refusal. Must not block.
    fn report_refusal(&self, destination: NetworkDestination, is_private: bool);
}

#[derive(Clone, Default)]
pub struct EgressPolicy {
    /// Whether public addresses on `WEB_PORTS` are allowed, in addition to `allowed_destinations`.
    pub allows_public_web: bool,
    pub allowed_destinations: Vec<NetworkDestination>,
    pub extension: Option<Arc<dyn EgressExtension>>,
}

#[derive(Debug, PartialEq)]
pub enum EgressDecision {
    /// The owner listed the destination, so any resolved address is allowed.
    Allowed,
    /// Allowed only if every resolved address is public.
    AllowedIfPublic,
}

impl EgressPolicy {
    /// The first check. Runs before `host` is resolved, so that a sandbox without network access
    /// cannot leak data through DNS queries.
    pub(super) fn check_egress_destination(
        &self,
        host: &Host,
        port: u16,
    ) -> Result<EgressDecision, &'static str> {
        let extension = self.extension.as_ref();
        if self
            .allowed_destinations
            .iter()
            .any(|destination| destination.matches_host_port(host, port))
        {
            Ok(EgressDecision::Allowed)
        } else if let Some(decision) =
            extension.and_then(|extension| extension.find_added_destination(host, port))
        {
            Ok(decision)
        } else if !self.allows_public_web {
            Err("the destination is not on the owner's allow-list")
        } else if net::is_loopback(host) {
            Err("the host's loopback interface is blocked unless the owner allows it")
        } else if WEB_PORTS.contains(&port) {
            Ok(EgressDecision::AllowedIfPublic)
        } else {
            Err("ports other than 80 and 443 are blocked unless the owner allows them")
        }
    }

    /// `has_private_address` is whether the second check failed.
    pub(super) fn report_refusal(&self, host: &Host, port: u16, has_private_address: bool) {
        if let Some(extension) = &self.extension {
            let destination = NetworkDestination {
                host: host.clone(),
                port: Some(port),
            };
            extension.report_refusal(destination, has_private_address || is_private_host(host));
        }
    }
}

/// Whether `host` is known to be private without a DNS query.
pub fn is_private_host(host: &Host) -> bool {
    match host {
        Host::Domain(_) => net::is_loopback(host),
        Host::Ipv4(address) => !is_public_address((*address).into()),
        Host::Ipv6(address) => !is_public_address(extract_embedded_ipv4((*address).into())),
    }
}

/// The second check, on the exact `addresses` that the gateway will connect to.
pub(super) fn require_public_addresses(
    addresses: &[IpAddr],
    host_networks: &[IpNet],
) -> Result<(), &'static str> {
    // An IPv6 home network has public addresses, so the whole subnet counts as local.
    let is_host_address = |address: IpAddr| {
        host_networks
            .iter()
            .any(|net| net.addr() == address || address.is_ipv6() && net.contains(&address))
    };
    if addresses
        .iter()
        .map(|&address| extract_embedded_ipv4(address))
        .all(|address| is_public_address(address) && !is_host_address(address))
    {
        Ok(())
    } else {
        Err("a private or local address is blocked unless the owner allows it")
    }
}

/// Returns the IPv4 address inside an IPv4-mapped or NAT64 `address`, or else `address`.
fn extract_embedded_ipv4(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V6(ipv6) if ipv6.segments()[..6] == [0x64, 0xff9b, 0, 0, 0, 0] => {
            let [.., a, b, c, d] = ipv6.octets();
            [a, b, c, d].into()
        }
        other => other.to_canonical(),
    }
}

fn is_public_address(address: IpAddr) -> bool {
    static NETWORKS: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
        NON_PUBLIC_NETWORKS
            .iter()
            .map(|block| block.parse().expect("the blocks are well formed"))
            .collect()
    });
    !NETWORKS.iter().any(|block| block.contains(&address))
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, Ipv6Addr};

    use proptest::prelude::*;

    use super::*;

    fn parse_ip_address(text: &str) -> IpAddr {
        match net::parse_canonical_hostname(text) {
            Some(Host::Ipv4(address)) => address.into(),
            Some(Host::Ipv6(address)) => address.into(),
            other => panic!("{text} is {other:?}"),
        }
    }

    fn generate_private_address() -> impl Strategy<Value = Ipv4Addr> {
        any::<[u8; 3]>().prop_flat_map(|[b, c, d]| {
            let blocks = [
                [10, b],
                [127, b],
                [0, b],
                [169, 254],
                [192, 168],
                [172, 16 | b & 15],
                [100, 64 | b & 63],
                [224 | b, b],
            ];
            prop::sample::select(blocks.map(|[a, b]| Ipv4Addr::new(a, b, c, d)).to_vec())
        })
    }

    #[test]
    fn address_check_accepts_only_public_non_host_addresses() {
        let host_networks =
            ["93.184.216.34/24", "2a01:4f8:1:2::5/64"].map(|net| net.parse().unwrap());
        for public_address in [
            "93.184.216.35",
            "[2606:4700::1]",
            "[64:ff9b::101:101]",
            "172.32.0.1",
            "100.128.0.1",
        ] {
            assert_eq!(
                require_public_addresses(&[parse_ip_address(public_address)], &host_networks),
                Ok(()),
                "{public_address}"
            );
        }
        for non_public_address in [
            "93.184.216.34",
            "[2a01:4f8:1:2::1]",
            "[::1]",
            "[::]",
            "[fe80::1]",
            "[fd00:ec2::254]",
            "[ff02::1]",
        ] {
            assert!(
                require_public_addresses(&[parse_ip_address(non_public_address)], &host_networks)
                    .is_err(),
                "{non_public_address}"
            );
        }
    }

    #[test]
    fn egress_without_public_web_allows_only_listed_destinations() {
        let policy = EgressPolicy {
            allows_public_web: false,
            allowed_destinations: vec!["Git.Example.:22".to_owned().try_into().unwrap()],
            extension: None,
        };
        let check = |host, port| {
            policy.check_egress_destination(&net::parse_canonical_hostname(host).unwrap(), port)
        };
        assert_eq!(check("git.EXAMPLE", 22), Ok(EgressDecision::Allowed));
        assert!(check("git.example", 443).is_err() && check("sub.git.example", 22).is_err());
    }

    proptest! {
        #![proptest_config(crate::testing::create_proptest_config())]
        #[test]
        fn private_address_in_any_notation_is_rejected(private in generate_private_address()) {
            let number = private.to_bits();
            let [a, b, c, d] = private.octets();
            let high = number >> 16;
            let low = number & 0xffff;
            let spellings = [
                format!("{private}."),
                format!("{number}"),
                format!("{number:#x}"),
                format!("0{a:o}.{b:#x}.{c}.0{d:o}"),
                format!("{a}.{}", number & 0xff_ffff),
                format!("[::ffff:{private}]"),
                format!("[::{private}]"),
                format!("[::ffff:0:{private}]"),
                format!("[64:ff9b::{private}]"),
                format!("[64:ff9b:1::{private}]"),
                format!("[2002:{high:x}:{low:x}::1]"),
                format!("[2001:0:{high:x}:{low:x}::1]"),
            ];
            for spelling in spellings {
                let result = require_public_addresses(&[parse_ip_address(&spelling)], &[]);
                prop_assert!(result.is_err(), "{spelling}");
                prop_assert!(is_private_host(&net::parse_canonical_hostname(&spelling).unwrap()));
            }
        }

        #[test]
        fn host_name_with_one_private_address_is_rejected(
           private in generate_private_address(),
           index in 0_usize..3,
           is_mapped: bool,
        ) {
           let public_ipv6 = Ipv6Addr::new(0x2606, 0x4700, 0, 0, 0, 0, 0, 1);
           let mut addresses = vec![IpAddr::from([1, 1, 1, 1]), public_ipv6.into()];
           let inserted = if is_mapped { private.to_ipv6_mapped().into() } else { private.into() };
           addresses.insert(index, inserted);
           prop_assert!(require_public_addresses(&addresses, &[]).is_err());
        }

        #[test]
        fn egress_to_public_web_allows_only_web_ports(port: u16) {
           let policy = EgressPolicy { allows_public_web: true, ..Default::default() };
           let decision = policy.check_egress_destination(&Host::Domain("a.example".into()), port);
           prop_assert_eq!(decision.is_ok(), WEB_PORTS.contains(&port));
        }
    }
}
