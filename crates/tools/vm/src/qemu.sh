#!/bin/sh
# Starts the image in this folder, with its console on standard output.
set -eu
if [ $# -lt 4 ]; then
    cat >&2 <<USAGE
usage: $0 tdx|snp|tpm CONFIG_DISK DATA_DISK NETDEV [QEMU OPTION...]
  NETDEV      as for QEMU's -netdev, such as tap,ifname=tap0,script=no
  CPUS=2 MEMORY=2G MAC=52:54:00:12:34:56 FIRMWARE=(the image's)     MEMORY is at least 1G
  tdx: QGS=4050, the vsock port of the host's quote service
  snp: CPU_MODEL=EPYC-Milan
  tpm: TPM=(swtpm's control socket) ACCEL=tcg
USAGE
    exit 2
fi

# In QEMU's lists of options, a comma stands for itself only when doubled.
listed() {
    printf %s "$1" | sed 's/,/,,/g'
}

here=$(dirname "$0") platform=$1 config=$(listed "$2") data=$(listed "$3") netdev=$4
shift 4
memory=${MEMORY:-2G} firmware=$here/firmware
[ -e "$firmware" ] || firmware=/usr/share/ovmf/OVMF.fd

case $platform in
tdx)
    quotes='{"type":"vsock","cid":"2","port":"'${QGS:-4050}'"}'
    set -- -accel kvm -cpu host \
        -machine q35,confidential-guest-support=tdx,kernel-irqchip=split,hpet=off,memory-backend=ram \
        -object "memory-backend-ram,id=ram,size=$memory" \
        -object '{"qom-type":"tdx-guest","id":"tdx","sept-ve-disable":true,"quote-generation-socket":'"$quotes}" "$@"
    ;;
snp)
    set -- -accel kvm -cpu "${CPU_MODEL:-EPYC-Milan}" \
        -machine q35,confidential-guest-support=snp,vmport=off,memory-backend=ram \
        -object "memory-backend-memfd,id=ram,size=$memory,share=true" \
        -object sev-snp-guest,id=snp,cbitpos=51,reduced-phys-bits=1,policy=0x30000,kernel-hashes=on "$@"
    ;;
tpm)
    # Phoenix needs RDRAND, and does not use that of an AMD before Zen 3.
    cpu=host
    [ "${ACCEL:=tcg}" != tcg ] || cpu=qemu64,family=25,model=1,+rdrand
    tpm=$(listed "${TPM:?name the control socket of swtpm}")
    set -- -accel "$ACCEL" -cpu "$cpu" -machine q35 -chardev "socket,id=tpm,path=$tpm" \
        -tpmdev emulator,id=tpm,chardev=tpm -device tpm-crb,tpmdev=tpm "$@"
    ;;
*)
    echo "$0: the platform is tdx, snp or tpm" >&2
    exit 2
    ;;
esac

# A confidential guest shares only what it copies out for a device.
virtio=disable-legacy=on,iommu_platform=on
exec qemu-system-x86_64 -nodefaults -display none -serial stdio -no-reboot \
    -smp "${CPUS:-2}" -m "$memory" -bios "${FIRMWARE:-$firmware}" \
    -kernel "$here/kernel" -initrd "$here/initrd" -append "$(cat "$here/cmdline")" \
    -drive "if=none,id=config,format=raw,readonly=on,file=$config" \
    -device "virtio-blk-pci,drive=config,$virtio" \
    -drive "if=none,id=data,format=raw,file=$data" -device "virtio-blk-pci,drive=data,$virtio" \
    -netdev "$netdev,id=net" \
    -device "virtio-net-pci,netdev=net,mac=${MAC:-52:54:00:12:34:56},romfile=,$virtio" "$@"
